// Tokenizers in the files of Hugging Face and SentencePiece.
#pragma once

#include <string>

#include "tandem/io/repository.h"
#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {

// `name` is a directory, a hub id, a tokenizer.json under any name, one of vocab.json and
// merges.txt, or a .model file. Rejects every unimplemented setting that would change the ids.
TokenizerSpec read_tokenizer_spec(const std::string& name);
TokenizerSpec read_tokenizer_spec(const io::Repository& repository);

// Writes tokenizer_config.json, and tokenizer.json or tokenizer.model.
void write_tokenizer_spec(const TokenizerSpec& spec, const io::Path& directory);

}  // namespace tandem::tokenizer
