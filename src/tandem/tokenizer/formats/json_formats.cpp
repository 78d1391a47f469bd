#include "tandem/tokenizer/formats/json_formats.h"

#include <simdjson.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "tandem/core/error.h"
#include "tandem/io/file.h"
#include "tandem/tokenizer/normalizer.h"

namespace tandem::tokenizer {
namespace {

using nlohmann::json;

constexpr int64_t kMaxId = 1 << 24;

// Each member of `object` must be in `supported_keys`, or be unset: null, false, zero or "".
void validate_supported_keys(const json& object, const std::string& prefix,
                             std::initializer_list<std::string_view> supported_keys) {
  for (const auto& [key, value] : object.get_ref<const json::object_t&>()) {
    const bool is_unset = value.is_null() || value == false || value == 0 || value == json("");
    if (!is_unset && !std::ranges::contains(supported_keys, key))
      throw_unsupported(prefix + key, value);
  }
}

bool has_type(const json& stage, const std::string& type) {
  return stage.is_object() && stage.value("type", "") == type;
}

void read_vocabulary(simdjson::dom::object tokens, TokenizerSpec& spec) {
  spec.token_ids.reserve(tokens.size());
  for (const auto [token, value] : tokens) {
    const auto id = static_cast<int64_t>(value);
    if (id < 0 || id >= kMaxId) {
      throw UserError("the token '{}' has id {}; ids must be from 0 to {}", token, id, kMaxId - 1);
    }
    spec.add_vocab_token(token, static_cast<int32_t>(id));
  }
}

void add_merge(std::string_view left, std::string_view right, TokenizerSpec& spec) {
  const auto id = [&](std::string_view token) {
    if (const auto found = spec.find(token)) return *found;
    throw UserError("merge {}, '{} {}', needs the token '{}', which the vocabulary lacks",
                    spec.merges.size() + 1, left, right, token);
  };
  spec.merges.push_back({id(left), id(right), id(std::string(left).append(right))});
}

void add_merge(std::string_view line, TokenizerSpec& spec) {
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) {
    throw UserError("merge {} is '{:.80}'; it must be two tokens with a space between them",
                    spec.merges.size() + 1, line);
  }
  add_merge(line.substr(0, space), line.substr(space + 1), spec);
}

// The members of `object`, except the large ones, which are read without building a tree.
json parse_small_members(simdjson::dom::object object) {
  json members = json::object();
  for (const auto [key, value] : object) {
    if (key == "model" || key == "vocab" || key == "merges") continue;
    members[std::string(key)] = io::parse_json(simdjson::minify(value), std::string(key));
  }
  return members;
}

// The steps of `stage`, with nested sequences flattened.
std::vector<json> flatten_steps(const json& stage, const std::string& list_key) {
  if (stage.is_null()) return {};
  if (!has_type(stage, "Sequence")) return std::vector<json>(1, stage);
  std::vector<json> steps;
  for (const json& part : stage.at(list_key)) {
    std::ranges::move(flatten_steps(part, list_key), std::back_inserter(steps));
  }
  return steps;
}

void read_normalizers(json& settings, TokenizerSpec& spec) {
  for (const json& step : flatten_steps(settings["normalizer"], "normalizers")) {
    spec.normalizers.push_back(step.dump());
  }
  const Normalizer validated(spec.normalizers);
}

std::optional<SplitPattern> detect_split_pattern(const std::vector<json>& steps) {
  if (steps.empty() || steps.size() > 2 || !has_type(steps.back(), "ByteLevel"))
    return std::nullopt;
  const bool uses_gpt2_regex = steps.back().value("use_regex", true);
  if (steps.size() == 1) return uses_gpt2_regex ? std::optional(SplitPattern::kGpt2) : std::nullopt;
  // The space would be prepended to each part that the first step produces.
  if (steps.back().value("add_prefix_space", true)) return std::nullopt;
  if (uses_gpt2_regex && has_type(steps[0], "Digits") && steps[0].value("individual_digits", false))
    return SplitPattern::kIndividualDigits;
  if (uses_gpt2_regex || !has_type(steps[0], "Split") ||
      steps[0].value("behavior", "") != "Isolated" || steps[0].value("invert", false)) {
    return std::nullopt;
  }
  for (const SplitPattern pattern : {SplitPattern::kLlama3, SplitPattern::kQwen2}) {
    if (steps[0].at("pattern").value("Regex", "") == get_pattern_regex(pattern)) return pattern;
  }
  return std::nullopt;
}

void read_byte_level(json& settings, TokenizerSpec& spec) {
  const json &pre_tokenizer = settings["pre_tokenizer"], &decoder = settings["decoder"];
  const std::vector<json> steps = flatten_steps(pre_tokenizer, "pretokenizers");
  const auto pattern = detect_split_pattern(steps);
  if (!pattern) throw_unsupported("pre_tokenizer", pre_tokenizer);
  if (!decoder.is_null() && !has_type(decoder, "ByteLevel")) throw_unsupported("decoder", decoder);
  spec.pattern = *pattern;
  spec.add_prefix_space = steps.back().value("add_prefix_space", true);
}

// Older files replace spaces in their normalizer, and have no pre-tokenizer.
void read_unsplit_metaspace(json& settings, TokenizerSpec& spec) {
  const json& pre_tokenizer = settings["pre_tokenizer"];
  spec.pre_tokenizer = PreTokenizerType::kNone;
  if (pre_tokenizer.is_null() && Normalizer(spec.normalizers)("a b").ends_with("a\u2581b")) return;
  if (!has_type(pre_tokenizer, "Metaspace") ||
      pre_tokenizer.value("replacement", "") != kSpaceMark || pre_tokenizer.value("split", true)) {
    throw_unsupported("pre_tokenizer", pre_tokenizer);
  }
  spec.add_prefix_space = pre_tokenizer.value("prepend_scheme", "") != "never";
  spec.prefix_only_first = pre_tokenizer.value("prepend_scheme", "") == "first";
}

// The post-processor may prepend one token to a text, and must add nothing else.
void read_bos_token(const json& processor, TokenizerSpec& spec) {
  for (const json& step : flatten_steps(processor, "processors")) {
    if (has_type(step, "ByteLevel")) continue;
    if (!has_type(step, "TemplateProcessing")) throw_unsupported("post_processor", processor);
    const json& parts = step.at("single");
    if (parts.size() == 1) continue;
    if (parts.size() != 2 || !parts[0].contains("SpecialToken"))
      throw_unsupported("post_processor", processor);
    const json& ids = step.at("special_tokens")
                          .at(parts[0]["SpecialToken"].at("id").get<std::string>())
                          .at("ids");
    if (ids.size() != 1 || !ids[0].is_number_unsigned() || ids[0] >= spec.size())
      throw_unsupported("post_processor", processor);
    spec.bos_token_id = ids[0].get<int32_t>();
  }
}

void read_metaspace(json& settings, TokenizerSpec& spec) {
  const std::vector<json> steps = flatten_steps(settings["pre_tokenizer"], "pretokenizers");
  const bool has_whitespace_split = steps.size() == 2 && has_type(steps[0], "WhitespaceSplit");
  if ((steps.size() != 1 && !has_whitespace_split) || !has_type(steps.back(), "Metaspace") ||
      steps.back().value("replacement", "") != kSpaceMark || !steps.back().value("split", true) ||
      steps.back().value("prepend_scheme", "") == "first") {
    throw_unsupported("pre_tokenizer", settings["pre_tokenizer"]);
  }
  spec.pre_tokenizer =
      has_whitespace_split ? PreTokenizerType::kWhitespace : PreTokenizerType::kMetaspace;
  spec.add_prefix_space = steps.back().value("add_prefix_space", true) &&
                          steps.back().value("prepend_scheme", "") != "never";
}

void read_bpe(simdjson::dom::object model, json& settings, TokenizerSpec& spec) {
  // The settings for unknown characters never apply: text with such a byte is rejected.
  json members = parse_small_members(model);
  spec.byte_fallback = members["byte_fallback"] == true;
  spec.ignore_merges = members["ignore_merges"] == true;
  validate_supported_keys(
      members, "model.",
      {"type", "unk_token", "fuse_unk", spec.byte_fallback ? "byte_fallback" : "ignore_merges"});
  read_normalizers(settings, spec);
  spec.byte_fallback ? read_unsplit_metaspace(settings, spec) : read_byte_level(settings, spec);
  read_vocabulary(model["vocab"], spec);
  for (const simdjson::dom::element merge : simdjson::dom::array(model["merges"])) {
    if (merge.is_string()) {
      add_merge(merge, spec);
    } else {
      add_merge(merge.at(0), merge.at(1), spec);
    }
  }
}

void read_unigram(simdjson::dom::object model, json& settings, TokenizerSpec& spec) {
  json members = parse_small_members(model);
  validate_supported_keys(members, "model.", {"type", "unk_id", "byte_fallback"});
  spec.algorithm = Algorithm::kUnigram;
  spec.byte_fallback = members["byte_fallback"] == true;
  for (const simdjson::dom::element token : simdjson::dom::array(model["vocab"])) {
    spec.append_scored_token(token.at(0), token.at(1));
  }
  if (spec.vocabulary.empty()) throw_unsupported("model.vocab", json::array());
  if (const json& id = members["unk_id"]; !id.is_null()) {
    if (!id.is_number_unsigned() || id >= spec.size()) throw_unsupported("model.unk_id", id);
    spec.unk_token_id = id.get<int32_t>();
  }

  read_normalizers(settings, spec);
  const bool is_byte_level = has_type(settings["pre_tokenizer"], "ByteLevel");
  is_byte_level ? read_byte_level(settings, spec) : read_metaspace(settings, spec);
  // The training objective adds BOS and EOS tokens.
  if (const json& processor = settings["post_processor"]; !processor.is_null()) {
    spec.post_processor = processor.dump();
  }
}

}  // namespace

void read_tokenizer_json(const std::string& text, TokenizerSpec& spec) {
  simdjson::dom::parser parser;
  const simdjson::dom::object root = parser.parse(text);
  const simdjson::dom::object model = root["model"];
  json settings = parse_small_members(root);
  validate_supported_keys(settings, "",
                          {"version", "added_tokens", "normalizer", "pre_tokenizer",
                           "post_processor", "decoder", "truncation", "padding"});
  for (const char* key : {"truncation", "padding"}) {
    // transformers saves these from the tokenizer's last call, and overwrites them in each call.
    if (!settings[key].is_null()) spdlog::info("The tokenizer's saved {} does not apply", key);
  }

  // Old files state no type.
  const std::string type =
      parse_small_members(model).value("type", model["vocab"].is_array() ? "Unigram" : "BPE");
  if (type != "BPE" && type != "Unigram") throw_unsupported("model.type", type);
  type == "BPE" ? read_bpe(model, settings, spec) : read_unigram(model, settings, spec);

  std::map<int64_t, AddedToken> added;
  for (const json& token : settings["added_tokens"]) {
    added[token.at("id")] = parse_added_token(token, /*special=*/false);
  }
  add_tokens_in_order(added, spec);
  if (type == "BPE") read_bos_token(settings["post_processor"], spec);
}

void read_vocab_json(const std::string& text, TokenizerSpec& spec) {
  simdjson::dom::parser parser;
  read_vocabulary(parser.parse(text), spec);
}

void read_merges_txt(const std::string& text, TokenizerSpec& spec) {
  for (const auto range : std::views::split(text, '\n')) {
    std::string_view line(range.begin(), range.end());
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!line.empty() && !line.starts_with("#version")) add_merge(line, spec);
  }
}

AddedToken parse_added_token(const json& token, bool special) {
  if (token.is_string()) return {.content = token, .special = special, .normalized = !special};
  const std::string content = token.at("content");
  validate_supported_keys(token, std::format("the added token {}'s ", content),
                          {"id", "content", "special", "normalized", "lstrip", "rstrip", "__type"});
  special = special || token.value("special", false);
  return {content, special, token.value("normalized", !special), token.value("lstrip", false),
          token.value("rstrip", false)};
}

void add_tokens_in_order(const std::map<int64_t, AddedToken>& tokens, TokenizerSpec& spec) {
  for (const auto& [declared_id, token] : tokens) {
    if (const int32_t id = spec.add_token(token); id != declared_id) {
      throw UserError(
          "the added token {} has id {}, but its position implies id {}; correct the id",
          token.content, declared_id, id);
    }
  }
}

void throw_unsupported(const std::string& setting, const json& value) {
  throw UserError(
      "{} is {:.200}, which is not implemented; use a tokenizer like GPT-2's, Llama's or T5's",
      setting, value.dump(-1, ' ', /*ensure_ascii=*/true));
}

}  // namespace tandem::tokenizer
