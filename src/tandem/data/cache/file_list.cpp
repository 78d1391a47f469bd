#include "tandem/data/cache/file_list.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/cache/cache.h"
#include "tandem/data/readers/records.h"

namespace tandem::data {
namespace {

bool is_token_format(Format format) {
  return format == Format::kTfRecord || format == Format::kBin;
}

void validate_format(const Source& file, const FileList& list, const DataOptions& options) {
  const Objective objective = options.objective;
  const bool has_token_ids = is_token_format(file.format);
  if (has_token_ids && objective != Objective::kAuto && objective != Objective::kCausal) {
    throw UserError(
        "{}: {} contains token ids, which only the causal objective reads; the objective {} needs "
        "text",
        list.location, file.name(), get_objective_name(objective));
  }
  const Format first_format = list.sources.files[0].format;
  if ((has_token_ids || is_token_format(first_format)) && file.format != first_format) {
    throw UserError(
        "{}: of {} and {}, one contains text and the other token ids, or their ids differ in "
        "format; list only one kind, or make them two sets of data.mixture",
        list.location, list.sources.files[0].name(), file.name());
  }
  if (file.format == Format::kText && reads_records(objective)) {
    Strings fields;
    for (const Field& field : get_record_fields(options)) fields.push_back("'" + field.name + "'");
    throw UserError(
        "{}: {} is plain text, but data.objective is {}; use records with the field{} {}{}",
        list.location, file.name(), get_objective_name(objective), fields.size() > 1 ? "s" : "",
        join(fields, " and "),
        objective == Objective::kStory ? ", or a WritingPrompts or WikiPlots directory" : "");
  }
}

}  // namespace

FileList FileList::resolve(const Strings& paths, std::string location, const DataOptions& options,
                           Split default_split) {
  if (options.objective == Objective::kStory) {
    if (auto stories = find_story_files(paths, location, options.format, default_split)) {
      if (options.input_field || options.target_field) {
        throw UserError("{}: {} has no fields; remove data.input_field and data.target_field",
                        location, paths[0]);
      }
      return {std::move(location), std::move(stories->sources), std::move(stories->split)};
    }
  }
  FileList list{location, find_sources(paths, location, options.format,
                                       {default_split, options.is_legacy()})};
  // The documentation next to a data set's records or tokens is not part of it.
  auto& files = list.sources.files;
  if (!options.is_legacy() &&
      std::ranges::any_of(files, [](const Source& file) { return file.format != Format::kText; })) {
    list.sources.skip_counts.skipped_files +=
        static_cast<int64_t>(std::erase_if(files, [](const Source& file) {
          const std::string stem = to_lower(io::Path(file.name()).stem().native());
          return file.is_discovered && file.format == Format::kText &&
                 (stem == "readme" || stem == "license");
        }));
  }
  for (const Source& file : list.sources.files) validate_format(file, list, options);
  return list;
}

TokenRange FileList::open(const DataOptions& options, const TokenizerCallbacks& tokenizer,
                          const distributed::ProcessGroup& group, const std::stop_token& stop) {
  auto& files = sources.files;
  for (Source& file : files) file = fetch(file, stop);
  // The tokenizer's errors quote the text, but do not name the file.
  const auto with_location = [&](const auto& encode) {
    try {
      return encode();
    } catch (const UserError& error) {
      throw UserError("{}: {}", files.size() == 1 ? files[0].name() : location, error.what());
    }
  };
  TokenizerCallbacks stoppable_tokenizer = tokenizer;
  stoppable_tokenizer.encode = [&](std::string_view text, std::vector<int32_t>& ids) {
    if (stop.stop_requested()) throw std::runtime_error("tokenizing was stopped");
    with_location([&] { tokenizer.encode(text, ids); });
  };
  stoppable_tokenizer.encode_chat = [&](const tokenizer::Conversation& messages) {
    return with_location([&] { return tokenizer.encode_chat(messages); });
  };
  token_input = detect_token_input(files, options);
  const auto store = get_or_build_store(files, options, stoppable_tokenizer, group);
  const auto document_ends = store->document_ends();
  SkipCounts& skip_counts = sources.skip_counts;
  (reads_images(options.objective) ? skip_counts.filtered_records : skip_counts.empty_documents) =
      store->empty_document_count();
  if (!options.separator.empty() &&
      std::ranges::count(files, Format::kText, &Source::format) == std::ssize(files) &&
      !document_ends.empty() &&
      std::ssize(document_ends) + store->empty_document_count() == std::ssize(files)) {
    spdlog::warn(R"({}: data.separator splits no file; a line break is "\n", in double quotes)",
                 location);
  }
  const int64_t documents_per_unit = std::max<int64_t>(1, get_documents_per_record(options)),
                unit_count = std::ssize(document_ends) / documents_per_unit;
  const auto get_token_offset = [&](double fraction) {
    const auto unit_index = static_cast<int64_t>(static_cast<double>(unit_count) * fraction);
    return unit_index == 0 ? 0 : document_ends[unit_index * documents_per_unit - 1];
  };
  return {store, get_token_offset(split.begin_fraction), get_token_offset(split.end_fraction)};
}

int64_t FileList::get_documents_per_record(const DataOptions& options) const {
  if (reads_records(options.objective) || token_input == TokenInput::kRecords) return 2;
  return token_input == TokenInput::kTfRecord ? 1 : 0;
}

}  // namespace tandem::data
