#include "tandem/tokenizer/formats/sentencepiece.h"

#include <cmath>
#include <cstring>
#include <unordered_set>

#if TANDEM_SENTENCEPIECE
#include <sentencepiece_processor.h>
#include <sentencepiece_trainer.h>
#endif

#include "tandem/core/error.h"
#include "tandem/io/protobuf.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {

// The field numbers are those of sentencepiece_model.proto.
SentencePieceModel::SentencePieceModel(std::string_view bytes) try {
  for (io::ProtobufReader model(bytes); const auto field = model.read_next_field(1);) {
    const io::ProtobufReader piece(*field);
    const std::string_view text = piece.get_bytes(1), score_bytes = piece.get_bytes(2);
    float score = 0;
    if (score_bytes.size() == sizeof score) std::memcpy(&score, score_bytes.data(), sizeof score);
    if (text.empty() || sanitize_utf8(text) != text || !std::isfinite(score)) {
      throw ParseError();
    }
    pieces.push_back({text, score, static_cast<Type>(piece.get_integer(3, 1))});
  }
  const io::ProtobufReader model(bytes), trainer(model.get_bytes(2)),
      normalizer(model.get_bytes(3));
  // The normalizer comes last, so a file that was truncated between two pieces lacks it.
  if (normalizer.empty()) throw ParseError();
  is_unigram = trainer.get_integer(3, 1) == 1;
  bos = io::ProtobufReader(trainer).read_next_field(46).value_or("<s>");
  eos = io::ProtobufReader(trainer).read_next_field(47).value_or("</s>");
  pad = io::ProtobufReader(trainer).read_next_field(48).value_or("<pad>");
  charsmap = normalizer.get_bytes(2);
  add_dummy_prefix = normalizer.get_integer(3, 1) != 0;
} catch (const ParseError&) {
  throw UserError("it is not a SentencePiece model, or is corrupt; check the file");
}

TokenizerSpec make_sentencepiece_spec(std::string bytes) {
  using Type = SentencePieceModel::Type;
  const SentencePieceModel model(bytes);
  TokenizerSpec spec{.algorithm = Algorithm::kSentencePiece,
                     .pre_tokenizer = PreTokenizerType::kMetaspace,
                     .add_prefix_space = model.add_dummy_prefix};
  for (const auto& [text, score, type] : model.pieces) {
    spec.append_scored_token(text, score);
    spec.byte_fallback |= type == Type::kByte;
    if (type == Type::kUnknown) spec.special_tokens_map["unk_token"] = text;
    if (type == Type::kUnknown || type == Type::kControl) spec.add_special_token(std::string(text));
  }
  for (const auto& [role, token] :
       {std::pair("bos_token", model.bos), {"eos_token", model.eos}, {"pad_token", model.pad}}) {
    if (spec.is_special(spec.find(token).value_or(-1))) spec.special_tokens_map[role] = token;
  }
  spec.sentencepiece = std::move(bytes);
  return spec;
}

#if TANDEM_SENTENCEPIECE
namespace {

void check_status(const sentencepiece::util::Status& status) {
  if (!status.ok()) throw UserError("SentencePiece: {}", status.error_message());
}

int64_t count_distinct_characters(const std::vector<WordCount>& words) {
  std::unordered_set<char32_t> alphabet;
  for (const WordCount& entry : words) {
    for (std::string_view rest = entry.word; !rest.empty();) {
      const Character character = decode_first_character(rest);
      alphabet.insert(character.code);
      rest.remove_prefix(character.size);
    }
  }
  return std::ssize(alphabet);
}

class SentencePieceEncoder final : public TokenizerModel {
 public:
  explicit SentencePieceEncoder(std::string_view bytes) {
    check_status(processor_.LoadFromSerializedProto(bytes));
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    std::vector<int> piece_ids;
    check_status(processor_.Encode(text, &piece_ids));
    ids.insert(ids.end(), piece_ids.begin(), piece_ids.end());
  }

 private:
  sentencepiece::SentencePieceProcessor processor_;
};

}  // namespace

std::unique_ptr<TokenizerModel> make_sentencepiece_encoder(std::string_view bytes) {
  return std::make_unique<SentencePieceEncoder>(bytes);
}

std::string get_default_charsmap() {
  sentencepiece::SentencePieceNormalizer normalizer;
  check_status(normalizer.LoadFromRuleName("nmt_nfkc"));
  const std::string model = normalizer.serialized_model_proto();
  return std::string(SentencePieceModel(model).charsmap);
}

std::string train_unigram(const std::vector<WordCount>& words, int32_t size,
                          bool is_character_level) {
  std::vector<std::string> lines;
  lines.reserve(words.size());
  for (const auto& [word, count] : words) lines.push_back(std::format("{}\t{}", word, count));
  const bool cover_all_characters =
      !is_character_level || count_distinct_characters(words) <= size / 4;
  const std::unordered_map<std::string, std::string> settings = {
      {"input_format", "tsv"},
      {"vocab_size", std::to_string(size)},
      {"hard_vocab_limit", "false"},
      {"bos_id", "-1"},
      {"eos_id", "-1"},
      {"normalization_rule_name", "identity"},
      {"add_dummy_prefix", "false"},
      {"remove_extra_whitespaces", "false"},
      {"split_by_unicode_script", is_character_level ? "true" : "false"},
      {"character_coverage", cover_all_characters ? "1" : "0.9999"},
      {"max_sentencepiece_length", is_character_level ? "16" : "32"},
      // Candidates are ranked without regard to the counts, so almost all must be kept.
      {"seed_sentencepiece_size", "4000000"},
      // The thread count affects the summation order, so it must not depend on the machine.
      {"num_threads", "8"},
      {"minloglevel", "2"}};
  std::string model;
  const auto status = sentencepiece::SentencePieceTrainer::Train(settings, lines, &model);
  if (status.ToString().contains("smaller than required_chars")) {
    throw UserError("the text has more common characters than there are tokens; raise the size");
  }
  check_status(status);
  return model;
}
#else
namespace {

[[noreturn]] void throw_unsupported() {
  throw UserError(
      "this build cannot run or train SentencePiece models; use a tokenizer.json, or build with "
      "TANDEM_SENTENCEPIECE=ON");
}

}  // namespace

std::unique_ptr<TokenizerModel> make_sentencepiece_encoder(std::string_view) {
  throw_unsupported();
}
std::string get_default_charsmap() { throw_unsupported(); }
std::string train_unigram(const std::vector<WordCount>&, int32_t, bool) { throw_unsupported(); }
#endif

}  // namespace tandem::tokenizer
