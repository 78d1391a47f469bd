#pragma once

#include "tandem/data/readers/schema.h"

namespace tandem::data {

struct DetectedSchema {
  Schema schema;
  std::string file_name;
  Strings ignored_fields;
};

// Returns the schema of the first record in `files`, which are fetched as needed. For text and
// token files, the format determines the schema. Empty if there is no record or if it is invalid;
// that error is reported when the files are read for training.
std::optional<DetectedSchema> detect_schema(std::span<const Source> files,
                                            const DataOptions& options);

// The same for a list of paths. It prefers local files, and then the last remote file, which the
// holdout needs anyway. Remote paths are skipped unless `allow_downloads`.
std::optional<DetectedSchema> detect_schema(Strings paths, const DataOptions& options, Split split,
                                            bool allow_downloads);

}  // namespace tandem::data
