#pragma once

#include <cstdint>

namespace tandem::data {

// Counts of the files, documents and records that a path list matched but that were not tokenized.
struct SkipCounts {
  int64_t empty_documents = 0;
  // Image records that have no codes, or that the filters reject.
  int64_t filtered_records = 0;
  // Hidden, binary and non-regular files found in directories and globs.
  int64_t skipped_files = 0;
  // Files that the list matches more than once. Each is read once.
  int64_t duplicate_files = 0;
  // Found in a directory or glob, but part of a validation or test split.
  int64_t other_split_files = 0;
};

}  // namespace tandem::data
