// JSON Lines, and arrays or sequences of objects that span lines. Only one record is in memory.
#include <simdjson.h>

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"
#include "tandem/data/readers/record_cursor.h"
#include "tandem/data/readers/text_reader.h"

namespace tandem::data {
namespace {

constexpr std::string_view kJsonWhitespace = " \t\n";

// The first block of the file that is not blank, without its leading whitespace.
std::string read_first_block(const io::Path& path) {
  std::string block;
  for (TextReader reader(path); block.empty() && reader.append_to(block);) {
    block.erase(0, block.find_first_not_of(kJsonWhitespace));
  }
  return block;
}

// Finds the extent of each top-level object, since simdjson cannot stream an array's elements. It
// has the interface of LineReader.
class JsonObjectSplitter {
 public:
  explicit JsonObjectSplitter(const Source& source) : name_(source.name()), reader_(source.path) {}

  bool next() {
    if (!skip_to_object()) return false;
    object_line_number_ = line_number_;
    object_.clear();
    int64_t depth = 0;
    bool in_string = false, is_escaped = false;
    do {
      if (!fill_buffer()) throw UserError("{}: the file ends inside this record", get_location());
      const size_t start = position_;
      do {
        const char c = buffer_[position_++];
        line_number_ += c == '\n' ? 1 : 0;
        if (in_string) {
          in_string = is_escaped || c != '"';
          is_escaped = !is_escaped && c == '\\';
        } else {
          in_string = c == '"';
          depth += (c == '{' ? 1 : 0) - (c == '}' ? 1 : 0);
        }
      } while (depth > 0 && position_ < buffer_.size());
      append_to_record(std::string_view(buffer_).substr(start, position_ - start), object_,
                       [&] { return get_location(); });
    } while (depth > 0);
    return true;
  }

  std::string& text() { return object_; }
  std::string get_location() const { return std::format("{}:{}", name_, object_line_number_); }

 private:
  bool fill_buffer() {
    if (position_ < buffer_.size()) return true;
    buffer_.clear();
    position_ = 0;
    return reader_.append_to(buffer_) && !buffer_.empty();
  }

  bool skip_to_object() {
    for (; fill_buffer(); ++position_) {
      const char c = buffer_[position_];
      if (c == '{') return true;
      line_number_ += c == '\n' ? 1 : 0;
      if (c == (in_array_ ? ']' : '[')) {
        in_array_ = !in_array_;
      } else if (!kJsonWhitespace.contains(c) && (!in_array_ || c != ',')) {
        throw UserError("{}:{}: `{}` is not a JSON object; each record must be one", name_,
                        line_number_, make_excerpt(std::string_view(buffer_).substr(position_)));
      }
    }
    if (in_array_)
      throw UserError("{}:{}: the file ends before the array's `]`", name_, line_number_);
    return false;
  }

  std::string name_;
  TextReader reader_;
  std::string buffer_, object_;
  size_t position_ = 0;
  int64_t line_number_ = 1, object_line_number_ = 1;
  bool in_array_ = false;
};

template <typename Splitter>
class JsonCursor final : public RecordCursor {
 public:
  JsonCursor(const Source& source, FieldFilter filter)
      : splitter_(source), filter_(std::move(filter)) {}

  std::optional<std::span<const Cell>> next() override {
    if (!splitter_.next()) return std::nullopt;
    try {
      parse_cells(splitter_.text());
    } catch (const simdjson::simdjson_error&) {
      throw UserError(
          "{}: `{}` is not a valid JSON object; write one object on each line, or one array of "
          "objects",
          get_location(), make_excerpt(splitter_.text()));
    }
    return cells_;
  }

  std::string get_location() const override { return splitter_.get_location(); }

 private:
  // An unpaired surrogate, which scraped text has where an emoji was truncated, becomes U+FFFD.
  static constexpr bool kReplaceSurrogates = true;

  // Unselected values are not parsed, so a huge number in one does no harm.
  void parse_cells(std::string& text) {
    text.reserve(text.size() + simdjson::SIMDJSON_PADDING);
    simdjson::ondemand::document record =
        parser_.iterate(text.data(), text.size(), text.capacity());
    cells_.clear();
    for (simdjson::ondemand::field member : record.get_object()) {
      Cell& cell = cells_.emplace_back(member.unescaped_key(kReplaceSurrogates).value());
      if (filter_(cell.name)) parse_value(member.value(), cell);
    }
    if (!record.at_end()) throw simdjson::simdjson_error(simdjson::TRAILING_CONTENT);
  }

  static void parse_value(simdjson::ondemand::value& value, Cell& cell) {
    const std::string_view token = value.raw_json_token();
    if (token.starts_with('"')) {
      cell.type = Cell::Type::kText;
      cell.value = value.get_string(kReplaceSurrogates);
    } else if (token.starts_with('[') || token.starts_with('{')) {
      cell.type = Cell::Type::kNested;
      cell.value = value.raw_json();
    } else if (const auto scalar = token.substr(0, token.find_last_not_of(kJsonWhitespace) + 1);
               scalar == "null" || scalar == "NaN") {  // Python writes a missing value as NaN
      cell.type = Cell::Type::kNull;
    } else {
      if (scalar != "true" && scalar != "false") static_cast<void>(value.get_double().value());
      cell.type = Cell::Type::kScalar;
      cell.value = scalar;
    }
  }

  Splitter splitter_;
  FieldFilter filter_;
  simdjson::ondemand::parser parser_;
  std::vector<Cell> cells_;
};

}  // namespace

bool is_json_array(const io::Path& path) { return read_first_block(path).starts_with('['); }

std::unique_ptr<RecordCursor> open_json_cursor(const Source& source, FieldFilter filter) {
  const std::string block = read_first_block(source.path);
  const bool is_indented =
      block.starts_with('{') && block.find_first_not_of(" \t", 1) == block.find('\n');
  if (block.starts_with('[') || is_indented) {
    return std::make_unique<JsonCursor<JsonObjectSplitter>>(source, std::move(filter));
  }
  return std::make_unique<JsonCursor<LineReader>>(source, std::move(filter));
}

}  // namespace tandem::data
