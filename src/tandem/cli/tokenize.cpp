#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "tandem/cli/commands.h"
#include "tandem/core/error.h"
#include "tandem/data/readers/text_reader.h"
#include "tandem/tokenizer/tokenizer.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::cli {
namespace {

struct TokenizeArguments {
  std::string tokenizer;
  std::optional<std::string> text, file;
  bool json = false, special_tokens = false, decode = false;
};

std::string read_input(const TokenizeArguments& arguments) {
  std::string text;
  if (arguments.file && arguments.file != "-") {
    for (data::TextReader reader(*arguments.file); reader.append_to(text);) continue;
    return text;
  }
  text = arguments.text ? *arguments.text : (std::ostringstream() << std::cin.rdbuf()).str();
  if (tokenizer::sanitize_utf8(text) != text) {
    throw UserError("{} is not UTF-8; convert it, for example with iconv",
                    arguments.text ? "--text" : "standard input");
  }
  return text;
}

// Accepts this command's output, with or without --json, and lists such as `[1, 2]`.
std::vector<int32_t> parse_ids(std::string_view text, int32_t vocab_size) {
  constexpr std::string_view kSeparators = " \t\r\n,[]{}";
  std::vector<int32_t> ids;
  for (size_t end = 0, start = 0;
       (start = text.find_first_not_of(kSeparators, end)) != std::string_view::npos;) {
    end = text.find_first_of(kSeparators, start);
    const std::string_view field = text.substr(start, end - start);
    if (ids.empty() && field == R"("ids":)") continue;
    int32_t id = -1;
    const char* const last = std::to_address(field.end());
    if (std::from_chars(std::to_address(field.begin()), last, id).ptr != last || id < 0 ||
        id >= vocab_size) {
      throw UserError("--decode: '{:.40}' is not an id; pass integers from 0 to {}", field,
                      vocab_size - 1);
    }
    ids.push_back(id);
  }
  return ids;
}

void run_tokenize(const TokenizeArguments& arguments) {
  const auto tokenizer = tokenizer::load_tokenizer(arguments.tokenizer);
  const std::string input = read_input(arguments);
  if (arguments.decode) {
    std::string text =
        tokenizer::sanitize_utf8(tokenizer->decode(parse_ids(input, tokenizer->size())));
    if (tokenizer->adds_prefix_space() && text.starts_with(' ')) text.erase(0, 1);
    std::cout << (arguments.json ? nlohmann::json{{"text", text}}.dump() + '\n' : text);
    return;
  }

  std::vector<int32_t> ids;
  tokenizer->encode(
      input,
      arguments.special_tokens ? tokenizer::SpecialText::kToken : tokenizer::SpecialText::kPlain,
      ids);
  std::string list;
  for (const int32_t id : ids) {
    if (!list.empty()) list += arguments.json ? ',' : ' ';
    list += std::to_string(id);
  }
  std::cout << (arguments.json ? R"({"ids":[)" + list + "]}" : list) << '\n';
}

}  // namespace

void add_tokenize_command(CLI::App& app) {
  const auto arguments = std::make_shared<TokenizeArguments>();
  CLI::App& command =
      *app.add_subcommand("tokenize", "Encode text as token ids, or decode ids to text");
  command.add_option("tokenizer", arguments->tokenizer, "A hub id, a directory, a file or `bytes`")
      ->required();
  CLI::Option* file = command.add_option(
      "file", arguments->file, "A file, read as training reads text; by default, standard input");
  // CLI11 would leave an optional empty for "", which is valid input.
  command
      .add_option_function<std::string>(
          "--text", [arguments](const std::string& text) { arguments->text = text; },
          "The input text")
      ->excludes(file);
  command.add_flag("--special-tokens", arguments->special_tokens,
                   "Parse special tokens in the text, instead of encoding them as plain text");
  command.add_flag("--decode", arguments->decode, "Read ids and print their text");
  command.add_flag("--json", arguments->json, R"(Print {"ids": [...]}, or {"text": ...})");
  command.callback([arguments] { run_tokenize(*arguments); });
}

}  // namespace tandem::cli
