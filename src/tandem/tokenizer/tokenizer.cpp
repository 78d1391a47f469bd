#include "tandem/tokenizer/tokenizer.h"

#include <array>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/io/hash.h"
#include "tandem/tokenizer/added_tokens.h"
#include "tandem/tokenizer/formats/files.h"
#include "tandem/tokenizer/formats/sentencepiece.h"
#include "tandem/tokenizer/formats/tokenizer_classes.h"
#include "tandem/tokenizer/models/bpe_model.h"
#include "tandem/tokenizer/models/unigram.h"
#include "tandem/tokenizer/pretokenizer.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {
namespace {

template <typename T>
std::string_view as_raw_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Combining marks and Hangul jamo may compose with the preceding character. The excluded ranges
// contain neither.
bool may_compose(char32_t code) {
  return code >= 0x300 && (code < 0x3000 || code > 0x3020) && (code < 0xFF00 || code > 0xFF60);
}

// Extracts added tokens, normalizes the remaining text, extracts the added tokens that match
// normalized text, and passes the rest to the model.
class TokenizerPipeline final : public Tokenizer {
 public:
  TokenizerPipeline(std::string name, TokenizerSpec spec)
      : name_(std::move(name)),
        spec_(std::move(spec)),
        normalizer_(spec_.normalizers),
        passes_(make_passes()),
        model_(make_model()) {}

  void encode(std::string_view text, SpecialText special,
              std::vector<int32_t>& ids) const override {
    encode_part(text, special, /*is_start=*/true, ids);
  }
  void encode_continuation(std::string_view text, SpecialText special,
                           std::vector<int32_t>& ids) const override {
    encode_part(text, special, /*is_start=*/false, ids);
  }

  size_t find_last_boundary(std::string_view text) const override {
    if (spec_.pre_tokenizer == PreTokenizerType::kNone && normalizer_("a") != "a")
      return 0;  // it prepends to each part
    const bool is_nfc_only = spec_.normalizers == std::vector<std::string>{R"({"type":"NFC"})"};
    if (spec_.pre_tokenizer != PreTokenizerType::kByteLevel ||
        !(normalizer_.empty() || is_nfc_only))
      return search_boundary(text);
    for (size_t position = text.size(); position > 0;) {
      position = find_previous_character(text, position);
      if (position > 0 && is_boundary(text, position)) return position;
    }
    return 0;
  }

  std::string decode(std::span<const int32_t> ids) const override {
    std::string bytes;
    for (const int32_t id : ids) bytes += spec_.id_to_bytes(id);
    return bytes;
  }

  bool adds_prefix_space() const override { return spec_.add_prefix_space; }

  std::optional<int32_t> find_token_id(std::string_view token) const override {
    return spec_.find(token);
  }

  bool is_special(int32_t id) const override { return spec_.is_special(id); }

  int32_t size() const override { return spec_.size(); }

  int32_t eos_token_id() const override {
    const auto entry = spec_.special_tokens_map.find("eos_token");
    if (entry != spec_.special_tokens_map.end()) return *spec_.find(entry->second);
    throw UserError(
        "the tokenizer {} has no EOS token; set eos_token in a tokenizer_config.json next to its "
        "files, and specify their directory",
        name_);
  }

  std::optional<int32_t> bos_token_id() const override { return spec_.bos_token_id; }

  // If there are several named templates, returns the default one.
  std::string get_chat_template() const override {
    const auto stored = spec_.passthrough_config.find("chat_template");
    if (stored == spec_.passthrough_config.end()) return "";
    for (nlohmann::json& entry : nlohmann::json::parse(stored->second)) {
      if (entry.is_object() && entry["name"] == "default")
        entry = nlohmann::json(entry["template"]);
      if (entry.is_string()) return entry;
    }
    return "";
  }
  void set_chat_template(const std::string& text) override {
    spec_.passthrough_config["chat_template"] = nlohmann::json(text).dump();
  }

  void add_special_tokens(const std::vector<std::string>& tokens) override {
    for (const std::string& token : tokens) spec_.add_special_token(token);
    passes_ = make_passes();
    model_ = make_model();
  }

  void adapt_to_model_type(const std::string& model_type) override {
    apply_forced_class(model_type, name_, spec_);
    normalizer_ = Normalizer(spec_.normalizers);
    passes_ = make_passes();
    model_ = make_model();
  }

  std::string compute_fingerprint() const override {
    std::string state = serialize_model_state();
    for (const auto& [id, token] : spec_.added_tokens) {
      // Which pass finds a token matters only if there is another to compete with it.
      const bool is_second_pass =
          token.normalized && (spec_.added_tokens.size() > 1 || !normalizer_.empty());
      state += std::format("{} {} {} {} {} {}", id, token.special, is_second_pass, token.lstrip,
                           token.rstrip, token.content);
      state += '\0';
    }
    return io::Hash().add(state).to_hex();
  }

  void save(const io::Path& directory) const override { write_tokenizer_spec(spec_, directory); }

 private:
  std::array<AddedTokens, 2> make_passes() const {
    return {AddedTokens(spec_, /*normalized=*/false, Normalizer()),
            AddedTokens(spec_, /*normalized=*/true, normalizer_)};
  }

  std::unique_ptr<TokenizerModel> make_model() const {
    if (spec_.algorithm == Algorithm::kBpe) return std::make_unique<BpeModel>(spec_);
    if (spec_.algorithm == Algorithm::kUnigram) return std::make_unique<UnigramModel>(spec_);
    return make_sentencepiece_encoder(spec_.sentencepiece);
  }

  // All settings that affect the ids, except the added tokens.
  std::string serialize_model_state() const {
    const TokenizerSpec& spec = spec_;
    if (spec.algorithm == Algorithm::kSentencePiece) return "sentencepiece\n" + spec.sentencepiece;
    std::string state =
        spec.algorithm == Algorithm::kBpe
            ? std::format("bpe {} {} {}\n", spec.add_prefix_space, spec.vocabulary.size(),
                          spec.merges.size())
            : std::format("unigram {} {} {} {} {}\n", spec.add_prefix_space, spec.vocabulary.size(),
                          static_cast<int>(spec.pre_tokenizer), spec.unk_token_id.value_or(-1),
                          spec.byte_fallback);
    if (spec.pattern != SplitPattern::kGpt2 || spec.pre_tokenizer == PreTokenizerType::kNone ||
        spec.ignore_merges || spec.bos_token_id) {
      state += std::format("{} {} {} {} {}\n", static_cast<int>(spec.pattern),
                           static_cast<int>(spec.pre_tokenizer),
                           spec.prefix_only_first && spec.add_prefix_space, spec.ignore_merges,
                           spec.bos_token_id.value_or(-1));
    }
    for (const std::string& step : spec.normalizers) (state += step) += '\n';
    for (const std::string& token : spec.vocabulary) (state += token) += '\0';
    // Scores originate as floats, and a round trip through Hugging Face may change a double's last
    // bit.
    const std::vector<float> scores(spec.scores.begin(), spec.scores.end());
    return state.append(as_raw_bytes(spec.merges)).append(as_raw_bytes(scores));
  }

  template <typename EncodeText>
  static void split_on_added_tokens(const AddedTokens& tokens, std::string_view text,
                                    SpecialText special, std::vector<int32_t>& ids,
                                    const EncodeText& encode_text) {
    while (const auto match = tokens.find(text, special)) {
      encode_text(text.substr(0, match->begin));
      ids.push_back(match->id);
      text.remove_prefix(match->end);
    }
    encode_text(text);
  }

  void encode_part(std::string_view text, SpecialText special, bool is_start,
                   std::vector<int32_t>& ids) const {
    const size_t start_index = ids.size();
    split_on_added_tokens(passes_[0], text, special, ids, [&](std::string_view raw) {
      const std::string normalized = normalizer_.empty() ? "" : normalizer_(raw);
      split_on_added_tokens(passes_[1], normalizer_.empty() ? raw : normalized, special, ids,
                            [&](std::string_view words) {
                              encode_words(words, is_start && ids.size() == start_index, ids);
                            });
    });
  }

  // For the other pre-tokenizers, the model adds the space.
  bool needs_prefix_space(std::string_view text, bool is_start) const {
    if (!spec_.add_prefix_space || text[0] == ' ') return false;
    if (spec_.pre_tokenizer != PreTokenizerType::kNone)
      return spec_.pre_tokenizer == PreTokenizerType::kByteLevel;
    return (is_start || !spec_.prefix_only_first) && !text.starts_with(kSpaceMark);
  }

  void encode_words(std::string_view text, bool is_start, std::vector<int32_t>& ids) const {
    if (spec_.algorithm == Algorithm::kSentencePiece) {
      // The library sums a text's scores in one float, which in a long text loses the precision to
      // distinguish them.
      constexpr size_t kPartSize = 1 << 15;
      for (size_t size = kPartSize; size < text.size();) {
        const size_t split_position = search_boundary(text.substr(0, size));
        model_->encode(text.substr(0, split_position), ids);
        text.remove_prefix(split_position);
        size = split_position > 0 ? kPartSize : 2 * size;
      }
    }
    if (text.empty()) return;
    if (needs_prefix_space(text, is_start)) {
      model_->encode(std::string(" ").append(text), ids);
    } else {
      model_->encode(text, ids);
    }
  }

  bool may_span_added_token(std::string_view text, size_t position) const {
    return passes_[0].may_span(text, position) || passes_[1].may_span(text, position);
  }

  // The normalizer's effect on whitespace depends on its rules, but extends no further than the
  // adjacent words. So the last few positions where whitespace follows a word are tested on a
  // window of text around them.
  size_t search_boundary(std::string_view text) const {
    constexpr size_t kWindowSize = 64;
    int remaining_attempts = 256;
    for (size_t end = text.size(), split_position = end - std::min(end, kWindowSize);
         split_position > 0 && remaining_attempts > 0; --split_position) {
      if (text[split_position] != ' ' && text[split_position] != '\n') continue;
      if (skip_spaces_left(text, split_position) != split_position ||
          may_span_added_token(text, split_position))
        continue;
      const size_t start = split_position > kWindowSize
                               ? find_previous_character(text, split_position - kWindowSize)
                               : 0;
      const std::string_view window =
          text.substr(0, find_previous_character(text, split_position + kWindowSize));
      --remaining_attempts;
      if (skip_spaces_right(window, split_position) < window.size() &&
          is_safe_split(window.substr(start), split_position - start)) {
        return split_position;
      }
    }
    return 0;
  }

  bool is_safe_split(std::string_view text, size_t split_position) const {
    for (const SpecialText special : {SpecialText::kPlain, SpecialText::kToken}) {
      std::vector<int32_t> unsplit_ids, split_ids;
      encode(text, special, unsplit_ids);
      encode(text.substr(0, split_position), special, split_ids);
      encode(text.substr(split_position), special, split_ids);
      if (unsplit_ids != split_ids) return false;
    }
    return true;
  }

  bool is_boundary(std::string_view text, size_t position) const {
    if (spec_.add_prefix_space && text[position] != ' ') return false;
    if (!normalizer_.empty() && may_compose(decode_first_character(text.substr(position)).code))
      return false;
    // With no merges, words do not matter; whitespace still does, to a token that strips it.
    const bool has_no_merges = spec_.algorithm == Algorithm::kBpe && spec_.merges.empty();
    const bool is_between_words =
        is_word_boundary(text, position, spec_.pattern) ||
        (has_no_merges && static_cast<signed char>(text[position - 1]) > ' ');
    return is_between_words && !may_span_added_token(text, position);
  }

  std::string name_;
  TokenizerSpec spec_;
  Normalizer normalizer_;
  std::array<AddedTokens, 2> passes_;
  std::unique_ptr<TokenizerModel> model_;
};

}  // namespace

std::unique_ptr<Tokenizer> load_tokenizer(const std::string& name) {
  return std::make_unique<TokenizerPipeline>(
      name, name == "bytes" ? make_bytes_spec() : read_tokenizer_spec(name));
}

std::unique_ptr<Tokenizer> load_tokenizer(const io::Repository& repository) {
  return std::make_unique<TokenizerPipeline>(repository.name(), read_tokenizer_spec(repository));
}

}  // namespace tandem::tokenizer
