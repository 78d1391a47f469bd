#pragma once

#include <atomic>
#include <cstdlib>

#include "support/files.h"
#include "tandem/data/prepare.h"

namespace tandem::data {

constexpr int32_t kEosId = 256;

// Provides a data directory, a private cache directory, and a tokenizer whose ids are the bytes.
class DataTest : public ::testing::Test {
 protected:
  DataTest() {
    ::setenv("TANDEM_CACHE", cache_directory.path().c_str(), /*overwrite=*/1);
    tokenizer.encode = [this](std::string_view text, std::vector<int32_t>& ids) {
      encoded_bytes += std::ssize(text);
      const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
      ids.insert(ids.end(), bytes, bytes + text.size());
    };
    tokenizer.find_last_boundary = [](std::string_view text) { return text.rfind(' ') + 1; };
    tokenizer.eos_token_id = kEosId;
    tokenizer.vocab_size = kEosId + 1;
    options.length = 8;
  }

  PreparedSet open_set(const std::filesystem::path& path) const {
    return prepare_set({path}, "data.train", options, tokenizer);
  }

  PreparedSet open_set(const std::string& name, std::string_view content) const {
    return open_set(directory.write(name, content));
  }

  // Returns the inputs in stored order, with `|` for each EOS token among the targets.
  static std::string decode_dataset(const Dataset& dataset) {
    std::string text;
    for (int64_t index = 0; index < dataset.get_sequence_count(); ++index) {
      const PackedSequence sequence = dataset.get_sequence(index);
      for (size_t i = 0; i < sequence.inputs.size(); ++i) {
        text += static_cast<char>(sequence.inputs[i]);
        if (sequence.targets[i] == kEosId) text += '|';
      }
    }
    return text;
  }

  std::string read_text(const std::string& name, std::string_view content) const {
    return decode_dataset(open_set(name, content).dataset);
  }

  testing::TempDirectory directory, cache_directory;
  DataOptions options;
  TokenizerCallbacks tokenizer;
  std::atomic<int64_t> encoded_bytes = 0;
};

}  // namespace tandem::data
