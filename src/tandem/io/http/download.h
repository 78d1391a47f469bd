// Resumable downloads: a partial file may contain the start of the body from an earlier attempt.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tandem/io/file.h"
#include "tandem/io/http/http.h"

namespace tandem::io {

// Waits until no other thread or process holds the lock at `path`. `name` is for the log.
File lock_download(const Path& path, const std::string& name);

// Completes and syncs `partial_path`. The remote content must not have changed since the download
// began. Returns the response if its status is an error.
std::optional<HttpResponse> download_immutable(HttpClient& http, const HttpRequest& request,
                                               const std::string& name, std::optional<int64_t> size,
                                               const Path& partial_path);

// Downloads the body to `path`, unless that exists. `path` appears only once it is complete.
void download_once(HttpRequest request, const std::string& name, const Path& path);

// Like `download_once`, but an existing copy is revalidated by its ETag or Last-Modified header,
// and downloaded again if it has neither. That happens once per process, so that a run sees one
// version. If the server is unreachable or returns an error, the copy is used with a warning.
void download_if_changed(HttpRequest request, const std::string& name, const Path& path);

// Writes the blocks from `next_block`, up to the first empty one, to `partial_path`, and then
// renames that to `path`. `name` and `size` are for the log.
void download_blocks(const std::function<std::string_view()>& next_block, const std::string& name,
                     int64_t size, const Path& partial_path, const Path& path);

}  // namespace tandem::io
