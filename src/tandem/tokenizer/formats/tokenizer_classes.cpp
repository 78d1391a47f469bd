#include "tandem/tokenizer/formats/tokenizer_classes.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/tokenizer/formats/json_formats.h"
#include "tandem/tokenizer/formats/sentencepiece.h"
#include "tandem/tokenizer/normalizer.h"

namespace tandem::tokenizer {
namespace {

using nlohmann::json;

constexpr const char *kT5 = "T5Tokenizer", *kAlbert = "AlbertTokenizer", *kQwen = "Qwen2Tokenizer",
                     *kGpt2 = "GPT2Tokenizer", *kLlama = "LlamaTokenizer";

std::string format_sentinel(int number) { return std::format("<extra_id_{}>", number); }

// Converts the model's pieces to a Hugging Face Unigram tokenizer.
TokenizerSpec convert_to_unigram(const SentencePieceModel& model) {
  using Type = SentencePieceModel::Type;
  TokenizerSpec spec{.algorithm = Algorithm::kUnigram};
  for (const auto& [text, score, type] : model.pieces) {
    spec.append_scored_token(text, score);
    if (type == Type::kControl) spec.add_token({.content = std::string(text), .special = true});
  }
  if (!model.charsmap.empty()) spec.normalizers = {make_precompiled_step(model.charsmap)};
  return spec;
}

void apply_t5(const TokenizerClass& settings, TokenizerSpec& spec) {
  spec.add_prefix_space = true;
  spec.unk_token_id = 2;
  for (const char* token : {"</s>", "<unk>", "<pad>"}) spec.add_special_token(token);
  for (int i = 0; i < settings.extra_ids; ++i) spec.add_special_token(format_sentinel(i));
  spec.passthrough_config["extra_ids"] = json(settings.extra_ids).dump();
  set_post_processor_template("", "</s>", spec);
}

void apply_albert(const TokenizerClass& settings, TokenizerSpec& spec) {
  std::vector<std::string> steps;
  const auto add = [&](const json& step) { steps.push_back(step.dump()); };
  for (const char* quotes : {"``", "''"}) {
    add({{"type", "Replace"}, {"pattern", {{"String", quotes}}}, {"content", "\""}});
  }
  if (!settings.keep_accents) {
    add({{"type", "NFKD"}});
    add({{"type", "StripAccents"}});
  }
  if (settings.do_lower_case) add({{"type", "Lowercase"}});
  spec.normalizers.insert(spec.normalizers.begin(), steps.begin(), steps.end());
  spec.add_prefix_space = settings.add_prefix_space.value_or(true);
  spec.unk_token_id = 1;
  for (const char* token : {"[CLS]", "[SEP]", "<unk>", "<pad>", "[MASK]"}) {
    spec.add_special_token(token);
  }
  // In transformers 5.9 the class lowercases and strips accents regardless of its settings.
  if (!settings.do_lower_case || settings.keep_accents)
    spec.passthrough_config.erase("tokenizer_class");
  set_post_processor_template("[CLS]", "[SEP]", spec);
}

void apply_to_bpe(const TokenizerClass& settings, TokenizerSpec& spec) {
  if (!rebuilds_bpe(settings.name, spec)) return;
  spec.normalizers.clear();
  spec.ignore_merges = false;
  spec.add_prefix_space = settings.add_prefix_space.value_or(settings.name == kLlama);
  if (settings.name == kLlama) {
    spec.prefix_only_first = !settings.legacy;
  } else if (settings.name == kQwen) {
    if (spec.add_prefix_space) throw_unsupported("add_prefix_space", true);
    spec.pattern = SplitPattern::kQwen2;
    spec.normalizers = {json{{"type", "NFC"}}.dump()};
  } else {
    spec.pattern = SplitPattern::kGpt2;
  }
}

}  // namespace

std::string resolve_class_name(const std::string& model_type, const std::string& declared_class) {
  if (model_type == "qwen2") return kQwen;
  if (!declared_class.empty()) return declared_class;
  if (model_type == "t5" || model_type == "mt5") return kT5;
  if (model_type == "gpt2" || model_type == "gptj") return kGpt2;
  if (model_type == "qwen3") return kQwen;
  return model_type == "albert" ? kAlbert : "";
}

bool rebuilds_bpe(const std::string& class_name, const TokenizerSpec& spec) {
  if (spec.algorithm != Algorithm::kBpe) return false;
  return spec.pre_tokenizer == PreTokenizerType::kByteLevel
             ? class_name == kGpt2 || class_name == kQwen
             : class_name == kLlama;
}

std::map<std::string, std::string> get_default_special_tokens(const std::string& class_name) {
  const std::string end(kEndOfText);
  if (class_name == kGpt2) return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
  if (class_name == kQwen) return {{"pad_token", end}, {"eos_token", end}, {"unk_token", end}};
  if (class_name != kLlama) return {};
  return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
}

void apply_forced_class(const std::string& model_type, const std::string& name,
                        TokenizerSpec& spec) {
  const std::string class_name = resolve_class_name(model_type, "TokenizersBackend");
  if (class_name != kQwen) return;
  const bool has_same_pattern = spec.merges.empty() || spec.pattern == SplitPattern::kQwen2;
  if (!rebuilds_bpe(class_name, spec) || !has_same_pattern || spec.add_prefix_space ||
      spec.ignore_merges) {
    throw UserError(
        "transformers reads the tokenizer of every {} model with {}, which would return other ids "
        "than the tokenizer {}; use one like Qwen's, or model_type qwen3 or llama",
        model_type, class_name, name);
  }
  apply_to_bpe({.name = class_name}, spec);
}

void apply_class(const TokenizerClass& settings, const io::Path& path, TokenizerSpec& spec) {
  if (spec.algorithm == Algorithm::kBpe) return apply_to_bpe(settings, spec);
  const bool is_supported = settings.name == kT5 || settings.name == kAlbert;
  if (spec.algorithm == Algorithm::kSentencePiece) {
    if (settings.name.empty() || settings.name == "SentencePieceBackend") return;
    const SentencePieceModel model(spec.sentencepiece);
    // Other classes assign different ids to the pieces.
    if (!is_supported || !model.is_unigram) {
      throw UserError(
          "{} is for transformers' {}, which is not implemented with this model; specify the file "
          "itself to get SentencePiece's own ids",
          path.string(), settings.name);
    }
    spec = convert_to_unigram(model);
    if (settings.name == kT5) append_sentinels(settings.extra_ids, spec);
  }
  if (!is_supported) return;
  std::erase_if(spec.normalizers,
                [](const std::string& step) { return json::parse(step)["type"] != "Precompiled"; });
  spec.pre_tokenizer = PreTokenizerType::kWhitespace;
  spec.byte_fallback = false;
  spec.passthrough_config["tokenizer_class"] = json(settings.name).dump();
  settings.name == kT5 ? apply_t5(settings, spec) : apply_albert(settings, spec);
}

void add_default_special_tokens(TokenizerSpec& spec) {
  constexpr std::pair<const char*, const char*> kDefaultSpecialTokens[] = {
      {"eos_token", "</s>"},  {"eos_token", "[SEP]"},  {"bos_token", "[CLS]"},
      {"cls_token", "[CLS]"}, {"sep_token", "[SEP]"},  {"unk_token", "<unk>"},
      {"pad_token", "<pad>"}, {"mask_token", "[MASK]"}};
  for (const auto& [role, token] : kDefaultSpecialTokens) {
    const auto added = spec.added_tokens.find(spec.find(token).value_or(-1));
    if (added != spec.added_tokens.end() && added->second.special) {
      spec.special_tokens_map.emplace(role, token);
    }
  }
}

void append_sentinels(int count, TokenizerSpec& spec) {
  for (int i = count - 1; i >= 0; --i) {
    spec.append_scored_token(format_sentinel(i), 0);
    spec.add_special_token(format_sentinel(i));
  }
}

void set_post_processor_template(const std::string& prefix_token, const std::string& suffix_token,
                                 TokenizerSpec& spec) {
  json single = json::array(), tokens;
  const auto add_token = [&](json& parts, const std::string& token, int type) {
    parts.push_back({{"SpecialToken", {{"id", token}, {"type_id", type}}}});
    tokens[token] = {{"id", token},
                     {"ids", json::array({spec.token_ids.at(token)})},
                     {"tokens", json::array({token})}};
  };
  const auto add_text = [&](json& parts, const char* name, int type) {
    parts.push_back({{"Sequence", {{"id", name}, {"type_id", type}}}});
    if (!suffix_token.empty()) add_token(parts, suffix_token, type);
  };
  if (!prefix_token.empty()) add_token(single, prefix_token, 0);
  add_text(single, "A", 0);
  json pair = single;
  add_text(pair, "B", prefix_token.empty() ? 0 : 1);
  spec.post_processor = json{
      {"type", "TemplateProcessing"},
      {"single", single},
      {"pair", pair},
      {"special_tokens",
       tokens}}.dump();
}

}  // namespace tandem::tokenizer
