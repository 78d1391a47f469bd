// Which files of a directory belong to a data set, and to which of its splits.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tandem/io/file.h"

namespace tandem::data {

enum class Split { kTrain, kValid, kTest };

// The split that the first keyword in a relative path names, with the keywords and separators of
// the `datasets` library: `data/train-00000-of-00002.parquet`, `test/a.jsonl`, `wiki.valid.txt`.
std::optional<Split> find_split_keyword(std::string_view relative_path);

// Returns the split to read for `requested`. Validation falls back to the test split, and then to
// the train split. Empty if no such split is `available`.
std::optional<Split> choose_split(Split requested, std::span<const std::optional<Split>> available);

// Whether the file has the name of one that `datasets` writes next to a data set's records.
bool is_dataset_metadata(const io::Path& path, bool has_arrow_sibling);

// The Arrow files of a directory that `Dataset.save_to_disk` wrote; empty for any other directory.
std::vector<io::Path> find_saved_dataset_files(const io::Path& directory);

}  // namespace tandem::data
