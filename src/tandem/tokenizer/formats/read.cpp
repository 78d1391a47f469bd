// Finds a tokenizer's files, and reads the settings that transformers stores next to them.
#include <simdjson.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/hub/hub_tree.h"
#include "tandem/io/run_files.h"
#include "tandem/tokenizer/formats/files.h"
#include "tandem/tokenizer/formats/json_formats.h"
#include "tandem/tokenizer/formats/sentencepiece.h"
#include "tandem/tokenizer/formats/tokenizer_classes.h"
#include "tandem/tokenizer/tokenizer.h"

namespace tandem::tokenizer {
namespace {

using nlohmann::json;

// Runs `read`, and prefixes any error message with `path`.
void run_with_error_location(const io::Path& path, const std::function<void()>& read) {
  try {
    read();
  } catch (const UserError& error) {
    throw UserError("{}: {}", path.string(), error.what());
  } catch (const simdjson::simdjson_error& error) {
    throw UserError("{} is not a tokenizer file: {}", path.string(), error.what());
  } catch (const json::exception& error) {
    throw UserError("{} is not a tokenizer file: {}", path.string(), error.what());
  }
}

// Like `run_with_error_location`, but passes the file's text to `read`.
void parse_file(const io::Path& path, const std::function<void(const std::string&)>& read) {
  std::string text = io::read_file(path);
  if (text.starts_with("\uFEFF")) text.erase(0, 3);
  run_with_error_location(path, [&] { read(text); });
}

void read_added_tokens_json(const json& ids, TokenizerSpec& spec) {
  std::map<int64_t, AddedToken> added;
  for (const auto& [content, id] : ids.items()) {
    if (!spec.added_tokens.contains(id)) added[id] = parse_added_token(content, /*special=*/false);
  }
  add_tokens_in_order(added, spec);
}

void read_json_file(const io::Repository& repository, const std::string& name,
                    const std::function<void(const json&)>& read) {
  if (const auto path = repository.find(name)) {
    parse_file(*path, [&](const std::string& text) { read(io::parse_json(text, "it")); });
  }
}

void read_added_tokens_decoder(const json& tokens_by_id, bool replace_existing,
                               TokenizerSpec& spec) {
  if (replace_existing) {
    for (const auto& [id, token] : std::exchange(spec.added_tokens, {})) {
      if (id >= std::ssize(spec.vocabulary)) spec.token_ids.erase(token.content);
    }
  }
  std::map<int64_t, AddedToken> added;
  for (const auto& [id, token] : tokens_by_id.items()) {
    added[json::parse(id)] = parse_added_token(token, /*special=*/false);
  }
  add_tokens_in_order(added, spec);
}

// `settings` is tokenizer_config.json, with any entries of special_tokens_map.json.
void read_settings(const json& settings, bool has_tokenizer_json, TokenizerSpec& spec) {
  const auto get_member = [&](const std::string& key) { return settings.value(key, json()); };
  const auto require_unset = [&](const char* key) {
    if (const json value = get_member(key); !value.is_null() && value != false)
      throw_unsupported(key, value);
  };
  for (const char* key : {"add_eos_token", "auto_map"}) require_unset(key);
  if (spec.algorithm != Algorithm::kBpe) require_unset("add_bos_token");
  // A Unigram tokenizer's normalizer determines this.
  if (spec.algorithm != Algorithm::kUnigram) require_unset("do_lower_case");
  for (const char* key : {"model_max_length", "padding_side", "chat_template"}) {
    if (settings.contains(key)) spec.passthrough_config[key] = get_member(key).dump();
  }

  const auto add_special = [&](const json& entry) {
    const AddedToken token = parse_added_token(entry, /*special=*/true);
    if (!spec.added_tokens.contains(spec.find(token.content).value_or(-1))) {
      spec.add_token(token);
    }
    spec.add_special_token(token.content);
    return token.content;
  };
  for (const char* role : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
                           "cls_token", "mask_token"}) {
    if (!get_member(role).is_null()) spec.special_tokens_map[role] = add_special(get_member(role));
  }
  // Any other such key names a token too, as `image_token` does.
  for (const auto& [key, value] : settings.items()) {
    if (key.ends_with("_token") && value.is_string()) add_special(value);
  }
  const json extra_tokens = get_member("extra_special_tokens");
  for (const json& token :
       extra_tokens.empty() ? get_member("additional_special_tokens") : extra_tokens) {
    add_special(token);
  }
  // transformers 5 takes the post-processor from tokenizer.json, whatever this entry says.
  if (!has_tokenizer_json && get_member("add_bos_token") == true &&
      spec.special_tokens_map.contains("bos_token")) {
    spec.bos_token_id = spec.find(spec.special_tokens_map["bos_token"]);
  }
}

// The paths of additional_chat_templates/*.jinja in the repository. `snapshot` is its local copy.
std::set<io::Path> list_additional_templates(const io::Repository& repository,
                                             const io::Path& snapshot) {
  const io::Path directory = "additional_chat_templates";
  std::set<io::Path> paths;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(snapshot / directory, ignored)) {
    paths.insert(directory / entry.path().filename());
  }
  if (const std::string& name = repository.name(); !is_directory(io::expand_home(name))) {
    try {
      io::HubTree tree("models", name.substr(0, name.find('@')), snapshot.filename());
      for (const auto& [path, file] : tree.list(directory, /*recursive=*/false)) paths.insert(path);
    } catch (const std::exception& error) {
      spdlog::warn("cannot list {} of {}: {}", directory.string(), name, error.what());
    }
  }
  std::erase_if(paths, [](const io::Path& path) { return path.extension() != ".jinja"; });
  return paths;
}

// Template files take precedence over the entry in tokenizer_config.json.
void read_chat_templates(const io::Repository& repository, TokenizerSpec& spec) {
  const auto default_file = repository.find("chat_template.jinja");
  const io::Path directory = io::expand_home(repository.name());
  if (!default_file && !is_directory(directory)) return;
  json templates = json::array();
  const auto add_template = [&](const std::string& name, const io::Path& path) {
    parse_file(path, [&](const std::string& text) {
      templates.push_back({{"name", name}, {"template", replace_all(text, "\r\n", "\n")}});
      spec.passthrough_config["chat_template"] =
          (name == "default" ? templates.back()["template"] : templates).dump();
    });
  };
  if (default_file) add_template("default", *default_file);
  for (const io::Path& path : list_additional_templates(
           repository, default_file ? default_file->parent_path() : directory)) {
    add_template(path.stem(), repository.get(path));
  }
}

void read_config_files(const io::Repository& repository, const io::Path& main_file,
                       const std::string& class_name, TokenizerSpec& spec) {
  const bool is_rebuilt = rebuilds_bpe(class_name, spec);
  json settings = json::object();
  for (const auto& [role, token] : get_default_special_tokens(class_name)) {
    if (is_rebuilt && spec.find(token)) settings[role] = token;
  }
  io::Path settings_file = main_file;
  const auto merge_settings = [&](const char* name) {
    read_json_file(repository, name, [&](const json& entries) {
      settings.update(entries);
      settings_file = repository.get(name);
    });
  };
  merge_settings("tokenizer_config.json");
  // transformers reads the two older files only without this entry.
  if (!settings.contains("added_tokens_decoder")) {
    read_json_file(repository, "added_tokens.json",
                   [&](const json& ids) { read_added_tokens_json(ids, spec); });
    merge_settings("special_tokens_map.json");
  }
  run_with_error_location(settings_file, [&] {
    if (settings.contains("added_tokens_decoder")) {
      read_added_tokens_decoder(settings["added_tokens_decoder"], is_rebuilt, spec);
    }
    read_settings(settings, main_file.filename() == "tokenizer.json", spec);
  });
  if (spec.bos_token_id >= spec.size()) throw_unsupported("post_processor", *spec.bos_token_id);
  read_chat_templates(repository, spec);
}

// The class that AutoTokenizer would pick, and its settings.
TokenizerClass read_class(const io::Repository& repository) {
  TokenizerClass result;
  read_json_file(repository, "tokenizer_config.json", [&](const json& settings) {
    const auto read = [&]<typename T>(const char* key, T& value) {
      if (!settings.value(key, json()).is_null()) value = settings[key].get<T>();
    };
    read("tokenizer_class", result.name);
    read("extra_ids", result.extra_ids);
    read("do_lower_case", result.do_lower_case);
    read("keep_accents", result.keep_accents);
    read("legacy", result.legacy);
    if (const json value = settings.value("add_prefix_space", json()); !value.is_null()) {
      result.add_prefix_space = value.get<bool>();
    }
    if (result.extra_ids < 0 || result.extra_ids > 1 << 16)
      throw_unsupported("extra_ids", result.extra_ids);
  });
  std::string model_type;
  // A checkpoint's files are exactly the tokenizer that it was trained with.
  if (!is_regular_file(io::expand_home(repository.name()) / "state.json")) {
    read_json_file(repository, "config.json", [&](const json& model) {
      model_type = model.value("model_type", "");
      const json declared_class = model.value("tokenizer_class", json());
      if (result.name.empty() && declared_class.is_string()) result.name = declared_class;
    });
  }
  if (result.name.ends_with("Fast")) result.name.resize(result.name.size() - 4);
  result.name = resolve_class_name(model_type, result.name);
  return result;
}

std::optional<io::Path> find_main_file(const io::Repository& repository) {
  for (const char* name : {"tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model"}) {
    if (auto path = repository.find(name)) return path;
  }
  return std::nullopt;
}

bool is_sentencepiece(const io::Path& path) {
  const std::string extension = to_lower(path.extension().string());
  return extension == ".model" || extension == ".spm";
}

// Sets the special tokens that the files leave to transformers' defaults, as GPT-2's and ALBERT's
// do.
void resolve_special_tokens(TokenizerSpec& spec, bool from_vocab_json) {
  if (!spec.special_tokens_map.contains("eos_token") &&
      (from_vocab_json || spec.find(kEndOfText))) {
    spec.add_special_token(std::string(kEndOfText));
    for (const char* role : {"bos_token", "eos_token", "unk_token"}) {
      spec.special_tokens_map.emplace(role, kEndOfText);
    }
  }
  if (spec.algorithm != Algorithm::kBpe || spec.byte_fallback) add_default_special_tokens(spec);
  if (const auto id = spec.bos_token_id) {
    set_post_processor_template(
        spec.added_tokens.contains(*id) ? spec.added_tokens[*id].content : spec.vocabulary[*id], "",
        spec);
  }
}

// Without `repository`, only `main_file` is read.
TokenizerSpec read_spec_from_file(const io::Path& main_file,
                                  const std::optional<io::Repository>& repository) {
  TokenizerSpec spec;
  const auto read = [&](const io::Path& path, void (*parse)(const std::string&, TokenizerSpec&)) {
    parse_file(path, [&](const std::string& text) { parse(text, spec); });
  };
  const bool is_vocab_and_merges = repository && main_file.filename() == "vocab.json";
  if (is_vocab_and_merges) {
    read(main_file, read_vocab_json);
    read(repository->get("merges.txt"), read_merges_txt);
  } else if (is_sentencepiece(main_file)) {
    parse_file(main_file, [&](const std::string& bytes) { spec = make_sentencepiece_spec(bytes); });
  } else {
    read(main_file, read_tokenizer_json);
  }
  if (repository) {
    TokenizerClass tokenizer_class = read_class(*repository);
    // Only tokenizer.json says how to split words, so without a class these files are GPT-2's.
    if (is_vocab_and_merges && !rebuilds_bpe(tokenizer_class.name, spec)) {
      tokenizer_class.name = resolve_class_name("gpt2", "");
    }
    apply_class(tokenizer_class, main_file, spec);
    read_config_files(*repository, main_file, tokenizer_class.name, spec);
  }
  resolve_special_tokens(spec, is_vocab_and_merges);
  return spec;
}

}  // namespace

bool has_tokenizer(const io::Repository& repository) {
  return find_main_file(repository).has_value();
}

TokenizerSpec read_tokenizer_spec(const io::Repository& repository) {
  if (const auto main_file = find_main_file(repository))
    return read_spec_from_file(*main_file, repository);
  throw UserError(
      "{} contains no tokenizer.json, vocab.json, spiece.model or tokenizer.model; specify a "
      "tokenizer that does, a tokenizer file, or `bytes`",
      repository.name());
}

TokenizerSpec read_tokenizer_spec(const std::string& name) {
  const io::Path path = io::expand_home(name);
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) {
    if (!std::filesystem::is_directory(path, ignored) &&
        (path.extension() == ".json" || path.extension() == ".txt" || is_sentencepiece(path))) {
      throw UserError("the tokenizer file {} does not exist; check the path", name);
    }
    return read_tokenizer_spec(io::Repository(io::find_run_model(path).value_or(name)));
  }
  const io::Repository repository(std::filesystem::absolute(path).parent_path());
  if (path.filename() == "vocab.json" || path.filename() == "merges.txt") {
    return read_spec_from_file(repository.get("vocab.json"), repository);
  }
  // If the tokenizer file has another name, the files next to it may belong to another tokenizer.
  return read_spec_from_file(
      path, path.filename() == "tokenizer.json" ? std::optional(repository) : std::nullopt);
}

}  // namespace tandem::tokenizer
