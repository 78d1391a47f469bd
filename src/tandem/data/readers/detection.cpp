#include "tandem/data/readers/detection.h"

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/data/objectives/story/story_files.h"
#include "tandem/data/readers/schema_reader.h"

namespace tandem::data {

std::optional<DetectedSchema> detect_schema(std::span<const Source> files,
                                            const DataOptions& options) {
  for (const Source& file : files) {
    if (!is_record_format(file.format)) {
      return DetectedSchema{file.format == Format::kText ? Schema::kText : Schema::kTokens,
                            file.name()};
    }
    const Source local_file = fetch(file);
    try {
      SchemaReader reader(local_file, options);
      if (reader.next())
        return DetectedSchema{reader.get_schema(), file.name(), reader.get_ignored_fields()};
    } catch (const UserError&) {
      break;
    }
  }
  return std::nullopt;
}

std::optional<DetectedSchema> detect_schema(Strings paths, const DataOptions& options, Split split,
                                            bool allow_downloads) try {
  if (!allow_downloads) std::erase_if(paths, io::is_url);
  if (find_story_files(paths, "", options.format, split))
    return DetectedSchema{Schema::kStory, paths[0]};
  std::vector<Source> files = find_sources(paths, "", options.format, {split}).files;
  // Text files come last: next to records they are usually a README.
  const auto remote_files =
      std::ranges::stable_partition(files, [](const Source& file) { return !file.remote; });
  std::ranges::reverse(remote_files);
  if (!allow_downloads) files.erase(remote_files.begin(), files.end());
  std::ranges::stable_partition(files, is_record_format, &Source::format);
  return detect_schema(files, options);
} catch (const UserError&) {
  return std::nullopt;
}

}  // namespace tandem::data
