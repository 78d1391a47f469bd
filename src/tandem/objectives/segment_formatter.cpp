#include "tandem/objectives/segment_formatter.h"

#include <algorithm>
#include <format>

#include "tandem/tokenizer/utf8.h"

namespace tandem::objectives {
namespace {

// Returns one line without terminal control characters. A token may contain an incomplete UTF-8
// character, which is shown as its bytes.
std::string escape_for_terminal(std::string_view bytes) {
  std::string output;
  while (!bytes.empty()) {
    const auto [code, size, is_truncated] = tokenizer::decode_first_character(bytes);
    const std::string_view character = bytes.substr(0, size);
    bytes.remove_prefix(size);
    if (const size_t index = std::string_view("\n\r\t\\").find(character);
        index != std::string_view::npos) {
      output += {'\\', R"(nrt\)"[index]};
    } else if (code < 0x20 || (code >= 0x7F && code < 0xA0) ||
               code == tokenizer::kReplacementCharacter) {
      for (const unsigned char byte : character) output += std::format("\\x{:02x}", byte);
    } else {
      output += character;
    }
  }
  return output;
}

TokenIds take_prefix(TokenIds& ids, size_t size) {
  return std::exchange(ids, ids.subspan(size)).first(size);
}

// Returns the length of the longest prefix of `targets` whose ids are all in the loss, or all
// ignored.
size_t count_same_mask_prefix(TokenIds targets) {
  const bool is_loss_target = targets[0] != data::kIgnoreIndex;
  return std::ranges::find_if(
             targets, [&](int32_t id) { return (id != data::kIgnoreIndex) != is_loss_target; }) -
         targets.begin();
}

}  // namespace

std::vector<Segment> split_segments(const data::PackedSequence& sequence) {
  std::vector<Segment> segments;
  segments.reserve(sequence.segment_lengths.size());
  TokenIds inputs = sequence.inputs, targets = sequence.targets, source = sequence.source;
  for (size_t i = 0; i < sequence.segment_lengths.size(); ++i) {
    segments.push_back(
        {.sequence = sequence,
         .index = i,
         .inputs = take_prefix(inputs, sequence.segment_lengths[i]),
         .targets = take_prefix(targets, sequence.segment_lengths[i]),
         .source = take_prefix(source, source.empty() ? 0 : sequence.source_segment_lengths[i])});
  }
  return segments;
}

std::string SegmentFormatter::format_tokens(TokenIds ids) const {
  std::string output;
  while (!ids.empty()) {
    const auto special =
        std::ranges::find_if(ids, [&](int32_t id) { return tokenizer_.is_special(id); });
    output += escape_for_terminal(tokenizer_.decode(take_prefix(ids, special - ids.begin())));
    if (!ids.empty())
      output += "⟪" + escape_for_terminal(tokenizer_.decode(take_prefix(ids, 1))) + "⟫";
  }
  return output;
}

std::string SegmentFormatter::format_causal(const Segment& segment) const {
  TokenIds inputs = segment.inputs, targets = segment.targets;
  std::string output = format_tokens(take_prefix(inputs, 1));
  while (!targets.empty()) {
    const TokenIds run = take_prefix(targets, count_same_mask_prefix(targets));
    const TokenIds next = take_prefix(inputs, std::min(run.size(), inputs.size()));
    output += run[0] == data::kIgnoreIndex ? format_tokens(next) : "⟦" + format_tokens(run) + "⟧";
  }
  return output;
}

std::string SegmentFormatter::format_masked(const Segment& segment) const {
  TokenIds inputs = segment.inputs, targets = segment.targets;
  std::string output;
  while (!targets.empty()) {
    const TokenIds run = take_prefix(targets, count_same_mask_prefix(targets));
    const std::string input_text = format_tokens(take_prefix(inputs, run.size()));
    output += run[0] == data::kIgnoreIndex ? input_text
                                           : std::format("⟦{}→{}⟧", input_text, format_tokens(run));
  }
  return output;
}

}  // namespace tandem::objectives
