// Parsers for Hugging Face's tokenizer files. Each throws a UserError that names any unimplemented
// setting that would change the ids.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {

void read_tokenizer_json(const std::string& text, TokenizerSpec& spec);
void read_vocab_json(const std::string& text, TokenizerSpec& spec);
void read_merges_txt(const std::string& text, TokenizerSpec& spec);

AddedToken parse_added_token(const nlohmann::json& token, bool special);
// Hugging Face numbers added tokens by their order, whatever ids the file states.
void add_tokens_in_order(const std::map<int64_t, AddedToken>& tokens, TokenizerSpec& spec);

[[noreturn]] void throw_unsupported(const std::string& setting, const nlohmann::json& value);

}  // namespace tandem::tokenizer
