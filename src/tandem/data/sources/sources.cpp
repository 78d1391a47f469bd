#include "tandem/data/sources/sources.h"

#include <fnmatch.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"
#include "tandem/data/readers/text_reader.h"
#include "tandem/data/sources/brace_expansion.h"
#include "tandem/io/run_files.h"

namespace tandem::data {
namespace {

namespace fs = std::filesystem;

// Returns kAuto if the extension is not recognized.
Format find_format_by_name(const io::Path& path, bool is_legacy) {
  const std::string extension = get_extension(path);
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json")
    return Format::kJsonl;
  if (extension == ".parquet") return Format::kParquet;
  // Also `.tfrecords` and `.tfrecord-00000-of-00008`.
  if (extension.starts_with(".tfrecord")) return Format::kTfRecord;
  if (extension == ".txt") return Format::kText;
  if (is_legacy) return Format::kAuto;
  if (extension == ".csv") return Format::kCsv;
  if (extension == ".tsv" || extension == ".tab") return Format::kTsv;
  if (extension == ".arrow" || extension == ".feather") return Format::kArrow;
  return extension == ".bin" ? Format::kBin : Format::kAuto;
}

bool is_binary_format(Format format) {
  return format == Format::kParquet || format == Format::kTfRecord || format == Format::kArrow ||
         format == Format::kBin;
}

bool is_index(const io::Path& path) { return get_extension(path) == ".index"; }

bool is_hidden(const io::Path& path) { return path.filename().native().starts_with('.'); }

// Returns sorted paths. An empty `directory` is the working directory.
std::vector<io::Path> list_directory(const io::Path& directory) {
  std::vector<io::Path> paths;
  const io::Path listed_directory = directory.empty() ? "." : directory;
  if (!fs::is_directory(listed_directory)) return paths;
  for (const auto& entry : fs::directory_iterator(listed_directory)) {
    paths.push_back(directory / entry.path().filename());
  }
  std::ranges::sort(paths);
  return paths;
}

// As in a shell, wildcards skip hidden names, and `**` does not follow symlinks.
void expand_glob(const io::Path& base, io::Path::iterator part, const io::Path::iterator& end,
                 std::set<io::Path>& matches) {
  if (part == end) {
    if (fs::exists(base)) matches.insert(base);
    return;
  }
  const auto next = std::next(part);
  if (!io::is_glob(*part)) return expand_glob(base / *part, next, end, matches);
  const bool is_recursive = *part == "**" && next != end;
  if (is_recursive) expand_glob(base, next, end, matches);
  for (const io::Path& child : list_directory(base)) {
    if (::fnmatch(part->c_str(), child.filename().c_str(), FNM_PERIOD) != 0) continue;
    if (!is_recursive || !fs::is_symlink(child)) {
      expand_glob(child, is_recursive ? part : next, end, matches);
    }
  }
}

// The directories of a pattern that precede its first wildcard.
io::Path get_glob_root(const io::Path& pattern) {
  io::Path root;
  for (const io::Path& part : pattern) {
    if (io::is_glob(part)) break;
    root /= part;
  }
  return root;
}

class SourceCollector {
 public:
  SourceCollector(std::string location, Format format, const SourceSelection& selection)
      : location_(std::move(location)),
        format_(format),
        selection_(selection),
        finder_(/*revalidate=*/!selection.is_legacy) {}

  void add_item(const std::string& item) {
    const bool is_remote = io::is_url(item);
    if (!is_remote && fs::exists(io::expand_home(item))) return add_local(item);
    for (const std::string& expanded_path : expand_braces(item, location_)) {
      is_remote ? add_remote(expanded_path) : add_local(expanded_path);
    }
  }

  Sources take_sources() { return std::move(sources_); }

 private:
  struct DiscoveredFile {
    Source source;
    std::string relative_path;  // from the directory that was searched
  };

  void add_local(const std::string& item) {
    const io::Path path = io::expand_home(item);
    const int64_t previous_match_count = get_match_count();
    visited_paths_.clear();
    is_bin_pattern_ = false;
    if (fs::is_regular_file(path)) {
      add_named_source({path});
    } else if (fs::is_directory(path)) {
      search_root_ = path.has_filename() ? path : path.parent_path();
      is_inside_run_ = io::is_run_file(search_root_);
      add_discovered_path(path);
      flush_discovered_files(/*select_split=*/true,
                             /*is_dataset=*/fs::exists(path / "dataset_dict.json"));
    } else if (fs::exists(path)) {
      throw UserError("{}: {} is a pipe or a device; save its text to a file", location_, item);
    } else if (io::is_glob(item)) {
      std::set<io::Path> matches;
      expand_glob({}, path.begin(), path.end(), matches);
      search_root_ = get_glob_root(path);
      is_inside_run_ = io::is_run_file(search_root_);
      is_bin_pattern_ = get_extension(path) == ".bin";
      for (const io::Path& match : matches)
        is_index(path) ? add_named_source({match}) : add_discovered_path(match);
      // A bare `*` selects no more than the directory's name would.
      flush_discovered_files(
          /*select_split=*/path.filename().native().find_first_not_of('*') == std::string::npos,
          /*is_dataset=*/false);
    } else {
      throw UserError("{}: '{}' does not exist; {}", location_, item, get_path_hint(path));
    }
    if (get_match_count() == previous_match_count) {
      throw UserError("{}: '{}' matches no data file; {}", location_, item, get_path_hint(path));
    }
  }

  // A remote file's content is not inspected, so one found under a prefix is selected only by its
  // name.
  void add_remote(const std::string& url) {
    const int64_t previous_match_count = get_match_count();
    for (auto& [file, is_incidental, relative_path] : find_remote(url)) {
      if (!is_incidental) {
        add_named_source(
            {.remote = std::move(file), .is_discovered = io::is_glob(io::redact_url(url))}, url);
      } else if (has_data_name(file.name) && !file.name.contains("/.")) {
        discovered_.push_back({{.remote = std::move(file)}, std::move(relative_path)});
      } else {
        skip_file(file.name);
      }
    }
    // A directory such as `test` names its split, whatever its files are called.
    const std::string directory =
        io::Path(url.substr(0, url.find_last_not_of("/*") + 1)).filename();
    const bool names_split =
        directory.find_first_of("-._ ") == std::string::npos && find_split_keyword(directory);
    flush_discovered_files(/*select_split=*/!names_split,
                           /*is_dataset=*/to_lower(url).starts_with("hf://"));
    if (get_match_count() == previous_match_count) {
      throw UserError("{}: '{}' matches no data file; check the path", location_,
                      io::redact_url(url));
    }
  }

  std::vector<io::RemoteFinder::FoundFile> find_remote(const std::string& url) try {
    return finder_.find(url);
  } catch (const UserError& error) {
    throw UserError("{}: {}", location_, error.what());
  }

  void add_named_source(const Source& source, const std::string& url = "") {
    if (!is_index(source.name())) return add_file(source);
    if (in_index_) throw UserError("{}: an index cannot list another; list its files", location_);
    const std::string outer_location = location_;
    const int64_t previous_match_count = get_match_count();
    in_index_ = true;
    const Strings lines = read_lines(source);
    for (size_t i = 0; i < lines.size(); ++i) {
      location_ = std::format("{}:{}", source.name(), i + 1);
      if (!lines[i].empty()) add_item(resolve_index_entry(lines[i], source, url));
    }
    in_index_ = false;
    location_ = outer_location;
    if (get_match_count() == previous_match_count) {
      throw UserError("{}: {} lists no file; put a path on each line", location_, source.name());
    }
  }

  // Returns the lines without leading and trailing whitespace.
  static Strings read_lines(const Source& index) {
    const io::Path path = fetch(index).path;
    std::string text;
    for (TextReader reader(path); reader.append_to(text);) {
      if (text.size() <= kMaxRecordSize) continue;
      throw UserError("{} is over {}; is it a list of paths?", index.name(),
                      format_bytes(kMaxRecordSize));
    }
    Strings lines;
    for (const auto range : std::views::split(text, '\n')) {
      std::string& line = lines.emplace_back(range.begin(), range.end());
      line.erase(line.find_last_not_of(" \t") + 1).erase(0, line.find_first_not_of(" \t"));
    }
    return lines;
  }

  // A relative path is resolved against the index's directory, or else the working directory. A
  // remote index never resolves to a local file.
  std::string resolve_index_entry(const std::string& line, const Source& index,
                                  const std::string& url) const {
    if (io::is_url(line)) return line;
    if (!index.remote) {
      const io::Path sibling_path = index.path.parent_path() / io::expand_home(line);
      return !fs::exists(sibling_path) && fs::exists(line) ? line : sibling_path.string();
    }
    if (line.starts_with('/')) {
      throw UserError("{}: '{}' is a local path; list URLs, or paths relative to the index's URL",
                      location_, line);
    }
    return io::resolve_relative_url(url, line);
  }

  static std::string get_path_hint(const io::Path& path) {
    Strings names;
    for (const io::Path& sibling : list_directory(path.parent_path()))
      names.push_back(sibling.filename());
    const std::string closest_match = find_closest_match(path.filename().native(), names);
    if (!closest_match.empty() && !fs::exists(path)) {
      return std::format("did you mean {}?", (path.parent_path() / closest_match).string());
    }
    if (path.is_absolute()) return "check the path";
    return std::format("check the path, which is relative to {}", fs::current_path().string());
  }

  int64_t get_match_count() const {
    return std::ssize(sources_.files) + sources_.skip_counts.duplicate_files;
  }

  // A discovered file may be skipped, unless its name identifies it as data.
  void add_discovered_path(const io::Path& path) {
    const bool is_directory = fs::is_directory(path);
    if (!visited_paths_.insert(is_directory ? fs::canonical(path) : path).second) return;
    if (!is_inside_run_ && io::is_run_file(path)) return;
    const auto add = [&](const io::Path& file) {
      discovered_.push_back({{file}, file.native().substr(search_root_.native().size())});
    };
    if (!is_directory)
      return fs::is_regular_file(path) && is_data_file(path) ? add(path) : skip_file(path);
    const auto saved_files =
        selection_.is_legacy ? std::vector<io::Path>() : find_saved_dataset_files(path);
    if (!saved_files.empty()) {
      std::ranges::for_each(saved_files, add);
      return;
    }
    for (const io::Path& child : list_directory(path)) {
      is_hidden(child) ? skip_file(child) : add_discovered_path(child);
    }
  }

  Format detect_format(const io::Path& path) const {
    return find_format_by_name(path, selection_.is_legacy);
  }

  // Many programs write `.bin` files, so the name or the pattern must say that one has tokens.
  bool has_data_name(const io::Path& path) const {
    const Format name_format = detect_format(path);
    if (name_format != Format::kBin) return name_format != Format::kAuto;
    return format_ == Format::kBin || is_bin_pattern_ ||
           find_split_keyword(path.filename().native());
  }

  bool is_data_file(const io::Path& path) const {
    const Format name_format = has_data_name(path) ? detect_format(path) : Format::kAuto;
    if (is_binary_format(format_)) {
      return name_format == format_ || (name_format == Format::kAuto && is_binary_file(path));
    }
    if (is_binary_format(name_format)) return format_ == Format::kAuto;
    return name_format != Format::kAuto || (!is_index(path) && !is_binary_file(path));
  }

  // Adds the files found in one directory or glob, except metadata and other splits. In a dataset
  // (`is_dataset`) with splits, a file that names no split belongs to none.
  void flush_discovered_files(bool select_split, bool is_dataset) {
    std::vector<DiscoveredFile> files = std::exchange(discovered_, {});
    const bool has_arrow_file = std::ranges::any_of(files, [&](const DiscoveredFile& file) {
      return detect_format(file.source.name()) == Format::kArrow;
    });
    std::erase_if(files, [&](const DiscoveredFile& file) {
      return !selection_.is_legacy && is_dataset_metadata(file.source.name(), has_arrow_file);
    });
    std::vector<std::optional<Split>> splits(files.size());
    std::optional<Split> chosen_split;
    if (select_split && selection_.split && !selection_.is_legacy) {
      for (size_t i = 0; i < files.size(); ++i) {
        if (has_data_name(files[i].source.name()))
          splits[i] = find_split_keyword(files[i].relative_path);
      }
      chosen_split = choose_split(*selection_.split, splits);
    }
    // Outside a data set, a file that names no split is training data.
    const bool is_strict = is_dataset || (chosen_split && chosen_split != Split::kTrain);
    const int64_t previous_match_count = get_match_count();
    for (size_t i = 0; i < files.size(); ++i) {
      const bool is_other_split = is_strict
                                      ? splits[i] != chosen_split
                                      : chosen_split && splits[i] && splits[i] != chosen_split;
      if (is_other_split) {
        spdlog::debug("{}: {} is in another split", location_, files[i].source.name());
        ++sources_.skip_counts.other_split_files;
      } else {
        files[i].source.is_discovered = true;
        add_file(std::move(files[i].source));
      }
    }
    if (!files.empty() && get_match_count() == previous_match_count) {
      throw UserError(
          "{}: the data set has no train split; to train on another, name its files, such as {}",
          location_, files[0].source.name());
    }
  }

  void skip_file(const io::Path& path) {
    spdlog::debug("{}: skipped {}", location_, path.string());
    ++sources_.skip_counts.skipped_files;
  }

  void add_file(Source source) {
    if (!file_identities_
             .insert(source.remote ? source.remote->fingerprint
                                   : fs::canonical(source.path).string())
             .second) {
      ++sources_.skip_counts.duplicate_files;
      return;
    }
    source.format = format_ == Format::kAuto ? detect_format(source.name()) : format_;
    // An index usually lists TFRecord files, under any name.
    if (source.format == Format::kAuto)
      source.format = in_index_ ? Format::kTfRecord : Format::kText;
    sources_.files.push_back(std::move(source));
  }

  std::string location_;
  Format format_;
  SourceSelection selection_;
  bool in_index_ = false;
  io::RemoteFinder finder_;
  Sources sources_;
  std::set<std::string> file_identities_;
  // Paths visited for the current item: symlinks can form a cycle, and a glob can match both a
  // directory and its files.
  std::set<io::Path> visited_paths_;
  std::vector<DiscoveredFile> discovered_;
  io::Path search_root_;
  bool is_bin_pattern_ = false;
  // Whether the user named a directory inside a run's output, in which case its files are not
  // skipped.
  bool is_inside_run_ = false;
};

}  // namespace

std::string get_extension(const io::Path& path) {
  const std::string extension = to_lower(path.extension().native());
  const bool is_compressed = extension == ".gz" || extension == ".gzip" || extension == ".zst" ||
                             extension == ".zstd" || extension == ".zlib";
  return is_compressed ? get_extension(path.stem()) : extension;
}

Sources find_sources(const Strings& paths, const std::string& location, Format format,
                     const SourceSelection& selection) {
  if (paths.empty())
    throw UserError("{} is empty; set it to files, directories, globs or URLs", location);
  SourceCollector collector(location, format, selection);
  try {
    for (const std::string& item : paths) collector.add_item(item);
  } catch (const fs::filesystem_error& error) {
    throw UserError("{}: cannot read {}: {}", location, error.path1().string(),
                    error.code().message());
  }
  return collector.take_sources();
}

Source fetch(const Source& source, const std::stop_token& stop) {
  Source local = source;
  if (local.path.empty() && local.remote) local.path = local.remote->fetch(stop);
  return local;
}

}  // namespace tandem::data
