#pragma once

#include <string>

namespace tandem::train {

// For a well-known `key` of transformers, TRL, PEFT, Axolotl, LLaMA-Factory or nanoGPT, in any
// section, returns advice on the equivalent option. Empty for any other key.
std::string find_foreign_key_advice(const std::string& key);

}  // namespace tandem::train
