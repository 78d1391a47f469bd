// The record layer: one interface to the records of JSON, CSV, TSV, Parquet and Arrow files.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tandem/data/sources/sources.h"

namespace tandem::data {

constexpr size_t kMaxRecordSize = size_t{256} << 20;

// One top-level field of a record.
struct Cell {
  enum class Type {
    kUnselected,  // the value was not read
    kNull,
    kText,    // valid UTF-8
    kBytes,   // from a binary column; may or may not be UTF-8
    kScalar,  // a number or a boolean, as JSON
    kNested   // a list or an object, as JSON
  };

  std::string_view name;
  Type type = Type::kUnselected;
  std::string_view value;
};

class RecordCursor {
 public:
  virtual ~RecordCursor() = default;
  // All fields of the next record, in stored order. The views are valid until the next call.
  virtual std::optional<std::span<const Cell>> next() = 0;
  // The file and the line or row of the last record.
  virtual std::string get_location() const = 0;
};

// Whether to read the value of the field with this name.
using FieldFilter = std::function<bool(std::string_view name)>;

// Fetches a remote source first. Throws UserError unless `is_record_format(source.format)`.
std::unique_ptr<RecordCursor> open_record_cursor(const Source& source, FieldFilter filter);

// The back ends. The source must have been fetched.
std::unique_ptr<RecordCursor> open_json_cursor(const Source& source, FieldFilter filter);
std::unique_ptr<RecordCursor> open_csv_cursor(const Source& source, const FieldFilter& filter);
std::unique_ptr<RecordCursor> open_columnar_cursor(const Source& source, const FieldFilter& filter);

// Whether the first character of the file, after any whitespace, is `[`.
bool is_json_array(const io::Path& path);

}  // namespace tandem::data
