#pragma once

#include <stop_token>
#include <string>

#include "tandem/data/cache/token_range.h"
#include "tandem/data/cache/tokenize.h"
#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/objectives/story/story_files.h"
#include "tandem/data/sources/sources.h"
#include "tandem/distributed/collective_errors.h"

namespace tandem::data {

// The files that one list of paths resolves to.
struct FileList {
  // Throws UserError for files that the objective cannot read. `default_split` is the split to read
  // from a directory that has several.
  static FileList resolve(const Strings& paths, std::string location, const DataOptions& options,
                          Split default_split);

  // Fetches and tokenizes the files that are not cached, and counts the empty documents in
  // `sources`. Throws soon after a stop is requested.
  TokenRange open(const DataOptions& options, const TokenizerCallbacks& tokenizer,
                  const distributed::ProcessGroup& group, const std::stop_token& stop = {});

  // The number of stored documents per record; 0 if the files contain plain documents.
  int64_t get_documents_per_record(const DataOptions& options) const;

  // Identifies the list in messages.
  std::string location;
  Sources sources;
  StorySplit split;
  // Set by `open`.
  TokenInput token_input = TokenInput::kNone;
};

}  // namespace tandem::data
