#include "tandem/data/objectives/story/story_files.h"

#include <algorithm>
#include <array>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/objectives/story/story_preprocessing.h"

namespace tandem::data {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 3> kSplitNames = {"train", "valid", "test"};
constexpr std::array<double, 4> kWikiPlotsSplits = {0, 0.9, 0.95, 1};
constexpr auto kPlainPlotsFile = "plots";

bool is_file(const io::Path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::optional<StoryFiles> find_writing_prompts(io::Path split) {
  if (split.extension() == ".wp_source" || split.extension() == ".wp_target") {
    split.replace_extension();
  }
  const io::Path prompts = split.native() + ".wp_source", stories = split.native() + ".wp_target";
  if (!is_file(prompts) && !is_file(stories)) return std::nullopt;
  return StoryFiles{{{{prompts, Format::kWritingPrompts}, {stories, Format::kWritingPrompts}}}};
}

std::optional<StoryFiles> find_wikiplots(const io::Path& split) {
  const io::Path titles = split.parent_path() / "titles";
  const size_t index =
      std::ranges::find(kSplitNames, split.filename().native()) - kSplitNames.begin();
  if (index == kSplitNames.size() || !is_file(titles)) return std::nullopt;
  io::Path plots = split.parent_path() / "plots_paragraph";
  if (!is_file(plots)) plots.replace_filename(kPlainPlotsFile);
  return StoryFiles{{{{titles, Format::kWikiPlots}, {plots, Format::kWikiPlots}}},
                    {kWikiPlotsSplits[index], kWikiPlotsSplits[index + 1]}};
}

std::optional<StoryFiles> find_split(const io::Path& split, Format format) {
  auto files = format == Format::kWikiPlots ? std::nullopt : find_writing_prompts(split);
  return files || format == Format::kWritingPrompts ? files : find_wikiplots(split);
}

std::optional<StoryFiles> find_story_corpus(const io::Path& path, Format format,
                                            Split default_split) {
  auto files = find_split(path / kSplitNames[static_cast<size_t>(default_split)], format);
  if (!files) return find_split(path, format);
  const io::Path validation_path = path / kSplitNames[static_cast<size_t>(Split::kValid)];
  if (find_split(validation_path, format)) files->split.validation = validation_path;
  return files;
}

class StoryLineReader {
 public:
  explicit StoryLineReader(const io::Path& path)
      : path_(path), reader_(open_document_reader({path, Format::kText}, {.separator = "\n"})) {}

  std::optional<std::string> next() {
    std::string line;
    while (const auto part = reader_->next()) {
      line += part->text;
      if (line.size() > kMaxRecordSize) {
        throw UserError("{}:{}: the line is over {}; put each story on its own line",
                        path_.string(), line_count_ + 1, format_bytes(kMaxRecordSize));
      }
      if (!part->ends_document) continue;
      ++line_count_;
      return line;
    }
    return std::nullopt;
  }

  const io::Path& path() const { return path_; }
  std::string get_location() const { return std::format("{}:{}", path_.string(), line_count_); }

 private:
  io::Path path_;
  std::unique_ptr<DocumentReader> reader_;
  int64_t line_count_ = 0;
};

class StoryReader final : public RecordReader {
 public:
  StoryReader(const io::Path& prompts, const io::Path& stories)
      : prompts_(prompts), stories_(stories) {}

  std::optional<std::span<const std::string_view>> next() override {
    while (true) {
      prompt_ = prompts_.next();
      story_ = stories_.path().filename() == kPlainPlotsFile ? read_next_plot() : stories_.next();
      if (!prompt_ && !story_) return std::nullopt;
      if (prompt_ && story_) {
        fields_ = {*prompt_, *story_};
        return fields_;
      }
      // Either file may end in blank lines.
      if (is_blank(prompt_ ? *prompt_ : *story_)) continue;
      throw UserError(
          "{}: {} has ended, so this line has no counterpart; the two files must match in order",
          (prompt_ ? prompts_ : stories_).get_location(),
          (prompt_ ? stories_ : prompts_).path().string());
    }
  }

  std::string get_location() const override { return stories_.get_location(); }

 private:
  // A sentence on each line, and a line of <EOS> after each story.
  std::optional<std::string> read_next_plot() {
    Strings sentences;
    while (const auto line = stories_.next()) {
      if (trim(*line) == "<EOS>") return group_sentences(sentences);
      if (!is_blank(*line)) sentences.emplace_back(trim(*line));
    }
    return sentences.empty() ? std::nullopt : std::optional(group_sentences(sentences));
  }

  StoryLineReader prompts_, stories_;
  std::optional<std::string> prompt_, story_;
  std::array<std::string_view, 2> fields_;
};

}  // namespace

std::optional<StoryFiles> find_story_files(const Strings& paths, const std::string& location,
                                           Format format, Split default_split) {
  if (format != Format::kAuto && !is_story_layout(format)) return std::nullopt;
  for (const std::string& item : paths) {
    auto files = find_story_corpus(io::expand_home(item), format, default_split);
    if (!files && format == Format::kAuto) continue;
    if (!files) {
      throw UserError(
          "{}: '{}' is not a directory that contains {}, nor DIRECTORY/train, /valid or /test; "
          "check the path and data.format",
          location, item,
          format == Format::kWikiPlots ? "`titles`, and `plots_paragraph` or `plots`"
                                       : "train.wp_source and train.wp_target");
    }
    if (paths.size() > 1) {
      throw UserError(
          "{}: '{}' is a corpus of stories, and must be the only path in its list; see "
          "data.mixture",
          location, item);
    }
    for (const Source& source : files->sources.files) {
      if (is_file(source.path)) continue;
      throw UserError("{}: {} is missing; put it in the same directory as the rest of its corpus",
                      location, source.path.string());
    }
    return files;
  }
  return std::nullopt;
}

std::unique_ptr<RecordReader> open_story_reader(const Source& prompts, const Source& stories) {
  return std::make_unique<StoryReader>(prompts.path, stories.path);
}

}  // namespace tandem::data
