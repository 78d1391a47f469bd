// probe_tokenizer TOKENIZER DIRECTORY SPECIAL...: adds the tokens and saves the tokenizer. Prints
// its properties, and the ids of standard input, encoded in parts split by `find_last_boundary`.
#include "tandem/tokenizer/tokenizer.h"

#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

int main(int argc, char** argv) try {
  using namespace tandem::tokenizer;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const auto tokenizer = load_tokenizer(arguments.at(0));
  tokenizer->add_special_tokens({arguments.begin() + 2, arguments.end()});
  tokenizer->save(arguments.at(1));

  const std::string text = (std::ostringstream() << std::cin.rdbuf()).str();
  std::vector<int32_t> ids, special_ids;
  int split_count = 0;
  std::string_view rest = text;
  for (size_t size = 100; size < rest.size(); ++size) {
    if ((rest[size] & 0xC0) == 0x80) continue;
    if (const size_t boundary = tokenizer->find_last_boundary(rest.substr(0, size)); boundary > 0) {
      tokenizer->encode(rest.substr(0, boundary), SpecialText::kToken, ids);
      rest.remove_prefix(boundary);
      size = 100;
      ++split_count;
    }
  }
  tokenizer->encode(rest, SpecialText::kToken, ids);
  for (int32_t id = 0; id < tokenizer->size(); ++id) {
    if (tokenizer->is_special(id)) special_ids.push_back(id);
  }
  std::cout << nlohmann::json{{"ids", ids},
                              {"cuts", split_count},
                              {"special", special_ids},
                              {"size", tokenizer->size()},
                              {"end", tokenizer->eos_token_id()},
                              {"fingerprint", tokenizer->compute_fingerprint()}};
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
