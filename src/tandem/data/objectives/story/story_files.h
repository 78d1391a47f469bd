// The directory layouts of the WritingPrompts and WikiPlots corpora.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "tandem/data/readers/documents.h"
#include "tandem/data/sources/sources.h"

namespace tandem::data {

constexpr bool is_story_layout(Format format) {
  return format == Format::kWritingPrompts || format == Format::kWikiPlots;
}

struct StorySplit {
  // The range of the files' records that belongs to the split, as fractions.
  double begin_fraction = 0, end_fraction = 1;
  // The path of the validation split, if the list named only the directory and it has one.
  std::optional<std::string> validation;
};

struct StoryFiles {
  // The prompts or titles, and then the stories.
  Sources sources;
  StorySplit split;
};

// `paths` may be DIRECTORY, which selects `default_split`, or DIRECTORY/train, /valid or /test.
// Empty if `format` is not a story layout and the paths contain none.
std::optional<StoryFiles> find_story_files(const Strings& paths, const std::string& location,
                                           Format format, Split default_split);

// Records of a prompt and a story, each as one line of its layout.
std::unique_ptr<RecordReader> open_story_reader(const Source& prompts, const Source& stories);

}  // namespace tandem::data
