#include <nlohmann/json.hpp>

#include "tandem/tokenizer/formats/files.h"

namespace tandem::tokenizer {
namespace {

using nlohmann::json;

json make_added_token_json(const AddedToken& token) {
  return {{"content", token.content}, {"special", token.special}, {"normalized", token.normalized},
          {"lstrip", token.lstrip},   {"rstrip", token.rstrip},   {"single_word", false}};
}

json make_bpe_json(const TokenizerSpec& spec) {
  const auto& tokens = spec.vocabulary;
  json vocabulary = json::object(), merges = json::array();
  for (size_t id = 0; id < tokens.size(); ++id) {
    if (!tokens[id].empty()) vocabulary[tokens[id]] = id;
  }
  // As "left right", the form that every version of the tokenizers library reads.
  for (const Merge& merge : spec.merges) {
    merges.push_back(tokens[merge.left] + ' ' + tokens[merge.right]);
  }
  json model = {{"type", "BPE"}, {"vocab", std::move(vocabulary)}, {"merges", std::move(merges)}};
  if (spec.byte_fallback) model["byte_fallback"] = true;
  if (spec.ignore_merges) model["ignore_merges"] = true;
  return model;
}

json make_unigram_json(const TokenizerSpec& spec) {
  json vocabulary = json::array();
  for (size_t id = 0; id < spec.vocabulary.size(); ++id) {
    vocabulary.push_back(json::array({spec.vocabulary[id], spec.scores[id]}));
  }
  return {{"type", "Unigram"},
          {"unk_id", spec.unk_token_id ? json(*spec.unk_token_id) : json()},
          {"byte_fallback", spec.byte_fallback},
          {"vocab", std::move(vocabulary)}};
}

json make_sequence_json(const std::string& list_key, const json& steps) {
  return {{"type", "Sequence"}, {list_key, steps}};
}

// Sets the pre-tokenizer, and the matching post-processor and decoder.
void write_pre_tokenizer(const TokenizerSpec& spec, json& file) {
  if (spec.pre_tokenizer == PreTokenizerType::kByteLevel) {
    file["pre_tokenizer"] = file["post_processor"] =
        file["decoder"] = {{"type", "ByteLevel"},
                           {"add_prefix_space", spec.add_prefix_space},
                           {"trim_offsets", false},
                           {"use_regex", true}};
    if (spec.pattern == SplitPattern::kGpt2) return;
    json first = {{"type", "Digits"}, {"individual_digits", true}};
    if (spec.pattern != SplitPattern::kIndividualDigits) {
      first = {{"type", "Split"},
               {"pattern", {{"Regex", get_pattern_regex(spec.pattern)}}},
               {"behavior", "Isolated"},
               {"invert", false}};
      file["pre_tokenizer"]["use_regex"] = false;
    }
    file["pre_tokenizer"] =
        make_sequence_json("pretokenizers", json::array({first, file["pre_tokenizer"]}));
    return;
  }
  const char* scheme = spec.prefix_only_first ? "first" : "always";
  const json metaspace = {{"type", "Metaspace"},
                          {"replacement", kSpaceMark},
                          {"prepend_scheme", spec.add_prefix_space ? scheme : "never"},
                          {"split", spec.pre_tokenizer != PreTokenizerType::kNone}};
  const auto prepend_to_metaspace = [&](const char* type) {
    return json::array({json{{"type", type}}, metaspace});
  };
  file["pre_tokenizer"] =
      spec.pre_tokenizer == PreTokenizerType::kWhitespace
          ? make_sequence_json("pretokenizers", prepend_to_metaspace("WhitespaceSplit"))
          : metaspace;
  file["decoder"] = spec.byte_fallback
                        ? make_sequence_json("decoders", prepend_to_metaspace("ByteFallback"))
                        : metaspace;
  if (spec.pre_tokenizer != PreTokenizerType::kNone) return;
  json steps = {{{"type", "Replace"}, {"pattern", {{"String", kSpaceMark}}}, {"content", " "}},
                {{"type", "ByteFallback"}},
                {{"type", "Fuse"}}};
  if (spec.add_prefix_space || !spec.normalizers.empty()) {
    steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  file["decoder"] = make_sequence_json("decoders", steps);
}

json make_tokenizer_json(const TokenizerSpec& spec) {
  json file = {{"version", "1.0"}, {"added_tokens", json::array()}};
  for (const auto& [id, token] : spec.added_tokens) {
    file["added_tokens"].emplace_back(make_added_token_json(token))["id"] = id;
  }
  json steps;
  for (const std::string& step : spec.normalizers) steps.push_back(json::parse(step));
  file["normalizer"] = steps.empty() ? json() : make_sequence_json("normalizers", steps);
  write_pre_tokenizer(spec, file);
  if (!spec.post_processor.empty()) {
    file["post_processor"] = json::parse(spec.post_processor);
  }
  const bool is_bpe = spec.algorithm == Algorithm::kBpe;
  file["model"] = is_bpe ? make_bpe_json(spec) : make_unigram_json(spec);
  return file;
}

json make_config_json(const TokenizerSpec& spec) {
  // This class uses tokenizer.json unchanged. The nulls prevent GPT-2's and Qwen's classes, where
  // they are used instead, from adding their default token.
  json config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                 {"model_input_names", json::array({"input_ids", "attention_mask"})},
                 {"add_prefix_space", spec.add_prefix_space},
                 {"clean_up_tokenization_spaces", false},
                 {"bos_token", nullptr},
                 {"pad_token", nullptr},
                 {"unk_token", nullptr}};
  if (spec.algorithm != Algorithm::kBpe && spec.special_tokens_map.contains("cls_token")) {
    config["model_input_names"] = {"input_ids", "token_type_ids", "attention_mask"};
  }
  if (spec.algorithm == Algorithm::kSentencePiece) {
    // This class calls the library, whose ids no tokenizer.json matches on every text.
    config["tokenizer_class"] = "SentencePieceBackend";
    if (spec.find("<extra_id_0>")) config["special_tokens_pattern"] = "eos";
    if (spec.special_tokens_map.contains("cls_token")) config["special_tokens_pattern"] = "cls_sep";
    for (const auto& [id, token] : spec.added_tokens) {
      config["added_tokens_decoder"][std::to_string(id)] = make_added_token_json(token);
    }
  }
  for (const auto& [role, token] : spec.special_tokens_map) config[role] = token;
  for (const auto& [key, value] : spec.passthrough_config) config[key] = json::parse(value);
  return config;
}

}  // namespace

void write_tokenizer_spec(const TokenizerSpec& spec, const io::Path& directory) {
  io::make_directories(directory);
  if (spec.algorithm == Algorithm::kSentencePiece) {
    io::write_file(directory / "tokenizer.model", spec.sentencepiece);
  } else {
    io::write_file(directory / "tokenizer.json", make_tokenizer_json(spec).dump() + '\n');
  }
  io::write_file(directory / "tokenizer_config.json", make_config_json(spec).dump(2) + '\n');
}

}  // namespace tandem::tokenizer
