#pragma once

#include <string>

#include "tandem/io/file.h"

namespace tandem::io {

// Whether the file's content has the hub's `etag`: the SHA-256 of a file in large-file storage, or
// else Git's SHA-1 or SHA-256 object id. An ETag of any other form cannot be checked, and matches.
bool matches_hub_etag(const Path& path, const std::string& etag);

}  // namespace tandem::io
