#include "tandem/data/readers/record_cursor.h"

#include "tandem/core/error.h"

namespace tandem::data {

std::unique_ptr<RecordCursor> open_record_cursor(const Source& source, FieldFilter filter) {
  if (!is_record_format(source.format)) {
    throw UserError(
        "{} has no records with fields; use JSONL, JSON, CSV, TSV, Parquet or Arrow, or set "
        "data.format if the extension is wrong",
        source.name());
  }
  if (source.format == Format::kJsonl) return open_json_cursor(fetch(source), std::move(filter));
#if TANDEM_ARROW
  const bool is_delimited = source.format == Format::kCsv || source.format == Format::kTsv;
  return (is_delimited ? open_csv_cursor : open_columnar_cursor)(fetch(source), filter);
#else
  throw UserError("{} needs Arrow; convert it to JSONL, or build with TANDEM_ARROW=ON",
                  source.name());
#endif
}

}  // namespace tandem::data
