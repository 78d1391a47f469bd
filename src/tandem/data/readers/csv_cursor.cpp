// CSV and TSV files with a header row, parsed by Arrow a block at a time. Every value is text.
#include "tandem/data/readers/record_cursor.h"

#if TANDEM_ARROW
#include <arrow/csv/parser.h>

#include <algorithm>
#include <set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"
#include "tandem/data/readers/text_reader.h"
#include "tandem/data/unicode.h"

namespace tandem::data {
namespace {

class CsvCursor final : public RecordCursor {
 public:
  CsvCursor(const Source& source, const FieldFilter& filter)
      : name_(source.name()), reader_(source.path) {
    options_.delimiter = read_delimiter(source.format == Format::kTsv ? '\t' : ',');
    options_.newlines_in_values = true;
    options_.invalid_row_handler = [this](const arrow::csv::InvalidRow& row) {
      if (is_blank(row.text)) return arrow::csv::InvalidRowResult::Skip;
      invalid_row_message_ = std::format(
          "the row `{}` has {} fields, but the header has {}; the header must be the first row, "
          "and a value that contains the delimiter or a line break must be in double quotes",
          make_excerpt(row.text), row.actual_columns, row.expected_columns);
      return arrow::csv::InvalidRowResult::Error;
    };
    const auto header = read_row();
    if (!header) return;
    for (const Value& value : *header) column_names_.emplace_back(strip(value.text));
    std::set<std::string_view> selected_names;
    for (const std::string& name : column_names_) {
      const bool is_selected = filter(name);
      if (is_selected && !name.empty() && !selected_names.insert(name).second) {
        throw UserError("{}: the header has two columns named '{}'; rename one", name_, name);
      }
      cells_.push_back({name, is_selected ? Cell::Type::kText : Cell::Type::kUnselected});
    }
  }

  std::optional<std::span<const Cell>> next() override {
    const auto row = read_row();
    if (!row) return std::nullopt;
    for (size_t i = 0; i < cells_.size(); ++i) cells_[i].value = (*row)[i].text;
    return cells_;
  }

  // The header is row 1.
  std::string get_location() const override {
    return std::format("{}, row {}", name_, row_number_);
  }

 private:
  struct Value {
    std::string_view text;
    bool is_quoted;
  };

  // Spreadsheets save `.csv` files with the delimiter of their locale, so the header decides.
  char read_delimiter(char default_delimiter) {
    while (buffer_.empty() && read_block()) buffer_.erase(0, buffer_.find_first_not_of(" \n"));
    const std::string header = buffer_.substr(0, buffer_.find('\n'));
    if (header.size() == 5 && header.starts_with("sep=")) {
      buffer_.erase(0, header.size());
      return header.back();
    }
    std::string unquoted;
    bool in_quotes = false;
    for (const char c : header) {
      in_quotes ^= c == '"';
      if (!in_quotes) unquoted += c;
    }
    return std::ranges::max({default_delimiter, '\t', ',', ';', '|'}, {}, [&](char delimiter) {
      return std::ranges::count(unquoted, delimiter);
    });
  }

  bool read_block() {
    if (is_at_end_) return false;
    is_at_end_ = !reader_.append_to(buffer_);
    if (is_at_end_ && !buffer_.empty()) buffer_ += '\n';
    return true;
  }

  // Skips rows whose values are all blank.
  std::optional<std::span<const Value>> read_row() {
    while (value_index_ < values_.size() || parse_block()) {
      const auto row = std::span<const Value>(values_).subspan(value_index_, column_count_);
      value_index_ += column_count_;
      ++row_number_;
      for (const Value& value : row) {
        if (value.is_quoted) validate_quotes(value.text);
      }
      if (!std::ranges::all_of(row, is_blank, &Value::text)) return row;
    }
    return std::nullopt;
  }

  // Parses at least one row into `values_`. Returns false at the end of the file.
  bool parse_block() {
    for (size_t min_size = TextReader::kBlockSize;;) {
      buffer_.erase(0, std::exchange(parsed_size_, 0));
      while (buffer_.size() < min_size && read_block()) continue;
      if (buffer_.empty()) return false;
      parser_.emplace(options_, column_count_);
      if (const auto status = parser_->Parse(buffer_, &parsed_size_); !status.ok()) {
        throw UserError("{}: {}", name_,
                        invalid_row_message_.empty() ? status.message() : invalid_row_message_);
      }
      if (parser_->num_rows() > 0) break;
      if (parsed_size_ > 0) continue;
      if (is_at_end_ || buffer_.size() >= kMaxRecordSize) {
        throw UserError("{}, row {}: a double quote in `{}` is not closed{}", name_,
                        row_number_ + 1, make_excerpt(buffer_),
                        is_at_end_ ? "" : ", or the row is over " + format_bytes(kMaxRecordSize));
      }
      min_size = std::min(2 * buffer_.size(), kMaxRecordSize);
    }
    column_count_ = parser_->num_cols();
    values_.resize(static_cast<size_t>(parser_->num_rows()) * column_count_);
    for (int32_t column = 0; column < column_count_; ++column) {
      size_t index = column;
      const auto store_value = [&](const uint8_t* data, uint32_t size, bool is_quoted) {
        values_[index] = {{reinterpret_cast<const char*>(data), size}, is_quoted};
        index += column_count_;
        return arrow::Status::OK();
      };
      parser_->VisitColumn(column, store_value).Warn();
    }
    value_index_ = raw_position_ = 0;
    return true;
  }

  // Arrow reads `"Yes," she said` as `Yes, she said`. A well-formed value is in the raw text
  // exactly as a CSV writer would quote it.
  void validate_quotes(std::string_view text) {
    std::string quoted = "\"";
    for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
    quoted += '"';
    const size_t found = buffer_.find(quoted, raw_position_);
    if (found == std::string::npos) {
      throw UserError(
          "{}: the value `{}` has text after its closing double quote; enclose the entire value "
          "in double quotes, and double each quote inside it",
          get_location(), make_excerpt(text));
    }
    raw_position_ = found + quoted.size();
  }

  std::string name_;
  TextReader reader_;
  arrow::csv::ParseOptions options_;
  std::string invalid_row_message_;
  Strings column_names_;
  std::vector<Cell> cells_;

  // Raw text, whose first `parsed_size_` bytes are the current block.
  std::string buffer_;
  uint32_t parsed_size_ = 0;
  size_t raw_position_ = 0;
  bool is_at_end_ = false;

  // The current block's values in row-major order. The parser owns their bytes.
  std::optional<arrow::csv::BlockParser> parser_;
  std::vector<Value> values_;
  size_t value_index_ = 0;
  int32_t column_count_ = -1;
  int64_t row_number_ = 0;
};

}  // namespace

std::unique_ptr<RecordCursor> open_csv_cursor(const Source& source, const FieldFilter& filter) {
  return std::make_unique<CsvCursor>(source, filter);
}

}  // namespace tandem::data
#endif
