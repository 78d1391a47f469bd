#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tandem/core/options.h"
#include "tandem/data/objective.h"
#include "tandem/tokenizer/chat_template.h"

namespace tandem::data {

// The values are part of the token cache's keys: append new ones.
enum class Format {
  kAuto,
  kText,
  kJsonl,
  kParquet,
  kTfRecord,
  kWritingPrompts,
  kWikiPlots,
  kCsv,
  kTsv,
  kArrow,
  kBin
};

// Whether files of this format contain records with named fields; see data/record_cursor.h.
constexpr bool is_record_format(Format format) {
  return format == Format::kJsonl || format == Format::kParquet || format == Format::kCsv ||
         format == Format::kTsv || format == Format::kArrow;
}

// Where a story has keywords: nowhere, all after its prompt, or before each paragraph.
enum class StoryKind { kPlain, kOutlineFirst, kOutlineByParagraph };

inline const std::vector<std::pair<std::string, StoryKind>> kStoryKindNames = {
    {"b0", StoryKind::kPlain},
    {"b1", StoryKind::kOutlineFirst},
    {"m", StoryKind::kOutlineByParagraph}};

// How to handle a record that exceeds the sequence length.
enum class OverflowPolicy { kTruncate, kDrop };

// The number of sentinel tokens, which limits the number of corrupted spans per example.
constexpr int32_t kSentinelCount = 100;

// Values of `data.version`. Increase kDataVersion when the same files and options would produce
// other training sequences, and keep the previous rules for stored runs.
constexpr int64_t kLegacyDataVersion = 1, kDataVersion = 2;

// The `data` section of a recipe.
struct DataOptions {
  Strings train;
  NamedStrings mixture;
  NamedNumbers weights;
  NamedStrings validation;
  // kAuto is read as kCausal.
  Objective objective = Objective::kAuto;
  // The sequence length. Must be resolved before a dataset is opened.
  std::optional<int64_t> length;
  std::optional<int64_t> target_length;
  bool isolate_documents = true;
  bool shuffle = true;
  std::optional<double> holdout;
  Format format = Format::kAuto;
  std::string separator;
  std::string field = "text";
  std::optional<std::string> input_field, target_field;
  OverflowPolicy overflow_policy = OverflowPolicy::kTruncate;
  StoryKind story = StoryKind::kOutlineByParagraph;
  tokenizer::ChatStyle chat_template = tokenizer::ChatStyle::kFromTokenizer;
  double noise_density = 0.15;
  double span_length = 3;
  bool sentence_order = true;
  // Used to build the TokenizerCallbacks: whether a special token's string in the text is encoded
  // as that token. If unset, such text is an error.
  std::optional<bool> parse_special_tokens;
  Strings ignore_fields;
  // Unset means kDataVersion.
  std::optional<int64_t> version;
  // Not a recipe key. Set if `length` is a default, which may grow up to this value.
  std::optional<int64_t> max_length;
  // Not a recipe key. Whether an unset `holdout` applies; by default, if `validation` is empty.
  std::optional<bool> use_default_holdout;
  // Not a recipe key. The first id of a decoder's inputs, which comes from the model.
  int32_t decoder_start_token_id = 0;
  // Not a recipe key. From the model: an image is `token_count` integers in [0, `vocab_size`).
  struct {
    int64_t token_count = 0, vocab_size = 0;
  } image;

  bool is_legacy() const { return version == kLegacyDataVersion; }

  void register_options(Options& options);
  // Calls `visit` with each list of paths.
  void for_each_path_list(const std::function<void(const std::string& key, Strings& paths)>& visit);
};

// Throws UserError for options that conflict, or that have no effect with the objective.
void validate_options(const DataOptions& options);

// The special tokens that the objective needs, in the order in which they must be added to a
// tokenizer that lacks them.
Strings get_required_tokens(const DataOptions& options);

}  // namespace tandem::data
