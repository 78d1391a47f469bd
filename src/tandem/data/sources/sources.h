#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tandem/data/options.h"
#include "tandem/data/skip_counts.h"
#include "tandem/data/sources/splits.h"
#include "tandem/io/file.h"
#include "tandem/io/remote.h"

namespace tandem::data {

struct Source {
  // Empty for a remote file until it is fetched.
  io::Path path;
  // Never kAuto.
  Format format;
  // Stays set once the file is fetched.
  std::optional<io::RemoteFile> remote;
  // Whether it was found in a directory or by a glob, as opposed to being named.
  bool is_discovered = false;

  // For messages.
  std::string name() const { return remote ? remote->name : path.string(); }
};

struct Sources {
  std::vector<Source> files;
  SkipCounts skip_counts;
};

// Returns the extension in lower case, ignoring any compression suffix.
std::string get_extension(const io::Path& path);

struct SourceSelection {
  // The split to read from a directory that has several; if unset, all of them.
  std::optional<Split> split = Split::kTrain;
  // The rules of `data.version: 1`: no splits, no CSV, Arrow or `.bin` files, no revalidation.
  bool is_legacy = false;
};

// Resolves paths, directories, globs and URLs to files: in the order of `paths`, and sorted by name
// within a directory or glob. Remote files are listed, not downloaded. `location` identifies
// `paths` in messages.
Sources find_sources(const Strings& paths, const std::string& location, Format format,
                     const SourceSelection& selection = {});

// The source with its `path` set. A remote file is downloaded once, into the cache. Throws soon
// after a stop is requested.
Source fetch(const Source& source, const std::stop_token& stop = {});

}  // namespace tandem::data
