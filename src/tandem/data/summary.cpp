#include <spdlog/spdlog.h>

#include <format>

#include "tandem/core/strings.h"
#include "tandem/data/prepare.h"

namespace tandem::data {
namespace {

// Appends "`count` `noun`s`suffix`" to `list`, unless `count` is 0.
void append_count(int64_t count, std::string_view noun, Strings& list,
                  std::string_view suffix = "") {
  if (count == 0) return;
  list.push_back(
      std::format("{} {}{}{}", format_integer(count), noun, count == 1 ? "" : "s", suffix));
}

}  // namespace

std::string PreparedSet::format_summary(bool count_all) const {
  const bool has_known_size = count_all || dataset.has_known_size();
  const DatasetCounts counts = has_known_size ? dataset.get_counts() : DatasetCounts();
  Strings sizes, truncations, skips;
  if (!components.empty()) {
    append_count(std::ssize(components), "mixed set", sizes);
    append_count(counts.sequence_count, "sequence", sizes, " in an epoch");
    std::string lines = join(sizes);
    for (const auto& [name, component] : components) {
      lines += std::format("\n  {}: {}", name, component.format_summary(count_all));
    }
    return lines;
  }

  append_count(file_count, "file", sizes, has_known_size ? "" : ", streamed during training");
  append_count(counts.document_count, "document", sizes);
  append_count(counts.record_count, "record", sizes);
  if (counts.example_count != counts.record_count)
    append_count(counts.example_count, "example", sizes);
  append_count(counts.target_count, "target", sizes);
  if (counts.is_target_count_approximate && counts.target_count > 0)
    sizes.back().insert(0, "about ");
  append_count(counts.sequence_count, "sequence", sizes);

  const std::string unit = has_records ? "record" : "document";
  append_count(counts.truncated_count, "overlong record", truncations);
  append_count(skip_counts.empty_documents, "empty " + unit, skips);
  append_count(skip_counts.filtered_records, "record", skips, " by the filters");
  append_count(counts.dropped_too_long_count, "overlong record", skips);
  append_count(counts.no_target_count, unit, skips, " with no target");
  append_count(skip_counts.skipped_files, "hidden or binary file", skips);
  append_count(skip_counts.other_split_files, "file", skips, " of another split");
  append_count(skip_counts.duplicate_files, "repeated file", skips);
  return join(sizes) + (truncations.empty() ? "" : "; truncated " + join(truncations)) +
         (skips.empty() ? "" : "; dropped " + join(skips));
}

void PreparedSet::log_truncation_warning(const std::string& name) const {
  for (const auto& [component_name, component] : components)
    component.log_truncation_warning(std::format("{} ({})", name, component_name));
  if (!components.empty() || !dataset.has_known_size()) return;
  const DatasetCounts counts = dataset.get_counts();
  if (counts.too_long_count == 0) return;
  spdlog::warn(
      "warning: {}: {:.3g}% of the records ({} of {}) are truncated or dropped because they do not "
      "fit in data.length={}; the longest needs {} tokens",
      name, 100.0 * counts.too_long_count / counts.unsplit_count,
      format_integer(counts.too_long_count), format_integer(counts.unsplit_count), dataset.length(),
      counts.max_record_length);
}

}  // namespace tandem::data
