// Readers of a single source file. They fetch a remote file first.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/data/options.h"
#include "tandem/data/readers/record_cursor.h"
#include "tandem/data/sources/sources.h"

namespace tandem::data {

// Reads a file's documents in parts that end at code point boundaries, so that no document has to
// fit in memory.
class DocumentReader {
 public:
  struct Part {
    // Valid until the next call.
    std::string_view text;
    bool ends_document;
  };

  virtual ~DocumentReader() = default;
  virtual std::optional<Part> next() = 0;
  // The file and, where known, the line of the last part.
  virtual std::string get_location() const = 0;
};

// A text file, or the records of the text schema.
std::unique_ptr<DocumentReader> open_document_reader(const Source& source,
                                                     const DataOptions& options);

// The lines of a text file that are not blank.
class LineReader {
 public:
  explicit LineReader(const Source& source);

  bool next();
  std::string& text() { return text_; }
  // The file and the number of the last line.
  std::string get_location() const;

 private:
  std::unique_ptr<DocumentReader> reader_;
  std::string text_;
  int64_t line_number_ = 0;
};

struct Field {
  std::string name;
  // The option that selects the field, for error messages.
  std::string option = "data.field";
  // kNumber is returned as text. kIntegers is returned as a JSON list, and is read from a list or,
  // in Parquet, also from little-endian int16 bytes.
  enum class Kind { kText, kNumber, kIntegers } kind = Kind::kText;
  bool is_optional = false;
};

// Whether the record lacks this optional field, as opposed to having an empty or null value.
inline bool is_absent(std::string_view field) { return field.data() == nullptr; }

// Named text fields of each record of a file, without schema recognition.
class RecordReader {
 public:
  virtual ~RecordReader() = default;
  // Returns one value per field, in the requested order and valid until the next call. Null is "".
  virtual std::optional<std::span<const std::string_view>> next() = 0;
  // The file and the line or row of the last record.
  virtual std::string get_location() const = 0;
};

std::unique_ptr<RecordReader> open_record_reader(const Source& source, std::vector<Field> fields);

// Reads the records of a pre-tokenized file.
class TokenIdReader {
 public:
  virtual ~TokenIdReader() = default;
  // Valid until the next call. Ids are non-negative, but are not checked against the vocabulary
  // size.
  virtual std::optional<std::span<const int32_t>> next() = 0;
  // The file and the number of the last record.
  virtual std::string get_location() const = 0;
};

// The feature `options.field` of a TFRecord file.
std::unique_ptr<TokenIdReader> open_tfrecord_reader(const Source& source,
                                                    const DataOptions& options);

bool is_blank(std::string_view text);

// The start of `text` on one line, for messages.
std::string make_excerpt(std::string_view text);

// Appends to a record, and throws UserError if it would exceed kMaxRecordSize.
void append_to_record(std::string_view part, std::string& record,
                      const std::function<std::string()>& get_location);

}  // namespace tandem::data
