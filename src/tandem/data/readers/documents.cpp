#include "tandem/data/readers/documents.h"

#include <algorithm>
#include <utility>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/schema_reader.h"
#include "tandem/data/readers/text_reader.h"

namespace tandem::data {
namespace {

// Returns the longest prefix of at most `size` bytes that ends at a code point boundary.
std::string_view get_utf8_prefix(std::string_view text, size_t size) {
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  return text.substr(0, size);
}

class SeparatedTextReader final : public DocumentReader {
 public:
  // With an empty separator, the file is one document.
  SeparatedTextReader(const Source& source, std::string separator)
      : name_(source.name()), reader_(fetch(source).path), separator_(std::move(separator)) {}

  std::optional<Part> next() override {
    if (is_finished_) return std::nullopt;
    while (true) {
      const std::string_view rest = std::string_view(buffer_).substr(position_);
      const size_t found = separator_.empty() ? std::string_view::npos : rest.find(separator_);
      if (found != std::string_view::npos) {
        position_ += found + separator_.size();
        last_was_separator_ = true;
        return Part{rest.substr(0, found), true};
      }
      // The last bytes stay in the buffer, since they may be the start of a separator.
      const auto part =
          get_utf8_prefix(rest, rest.size() - std::min(rest.size(), separator_.size()));
      if (!part.empty()) {
        position_ += part.size();
        last_was_separator_ = false;
        return Part{part, false};
      }
      buffer_.erase(0, std::exchange(position_, 0));
      if (!reader_.append_to(buffer_)) break;
    }
    is_finished_ = true;
    // The separator may be a terminator, so one at the end of the file starts no document.
    if (last_was_separator_ && buffer_.empty()) return std::nullopt;
    return Part{buffer_, true};
  }

  std::string get_location() const override { return name_; }

 private:
  std::string name_;
  TextReader reader_;
  std::string separator_, buffer_;
  size_t position_ = 0;
  bool last_was_separator_ = false, is_finished_ = false;
};

class NamedFieldReader final : public RecordReader {
 public:
  NamedFieldReader(const Source& source, std::vector<Field> fields)
      : fields_(std::move(fields)),
        record_(source,
                [this](std::string_view name) {
                  return std::ranges::any_of(fields_, [&](const Field& field) {
                    return is_field_in_cell(field.name, name);
                  });
                }),
        texts_(fields_.size()),
        buffers_(fields_.size()) {}

  std::optional<std::span<const std::string_view>> next() override {
    if (!record_.next()) return std::nullopt;
    for (size_t i = 0; i < fields_.size(); ++i) texts_[i] = get_field(fields_[i], buffers_[i]);
    return texts_;
  }

  std::string get_location() const override { return record_.get_location(); }

 private:
  std::string_view get_field(const Field& field, std::string& buffer) {
    const Cell* cell = record_.find(field.name, /*ignore_case=*/!field.is_optional);
    if (cell == nullptr) {
      if (field.is_optional) return {};
      throw UserError("{}: the record has no field '{}'; set {} to one of its fields: {}",
                      get_location(), field.name, field.option, record_.format_names());
    }
    if (field.kind == Field::Kind::kIntegers && cell->type == Cell::Type::kNested) {
      return cell->value == "[]" ? "" : cell->value;
    }
    if (field.kind == Field::Kind::kIntegers && cell->type == Cell::Type::kBytes) {
      return buffer = format_int16_list(cell->value);
    }
    return record_.get_text(*cell, field.option, /*allow_scalar=*/field.kind != Field::Kind::kText);
  }

  static std::string format_int16_list(std::string_view bytes) {
    std::string list;
    for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
      const auto number = static_cast<int16_t>((bytes[i] & 0xFF) | (bytes[i + 1] & 0xFF) << 8);
      list += (i == 0 ? '[' : ',') + std::to_string(number);
    }
    return list.empty() ? list : list + ']';
  }

  std::vector<Field> fields_;
  RecordFields record_;
  std::vector<std::string_view> texts_;
  Strings buffers_;
};

// Each record's text is a document.
class RecordDocumentReader final : public DocumentReader {
 public:
  RecordDocumentReader(const Source& source, DataOptions options)
      : options_(std::move(options)), records_(source, options_) {}

  std::optional<Part> next() override {
    if (remaining_text_.empty()) {
      if (!records_.next()) return std::nullopt;
      remaining_text_ = records_.get_document();
    }
    const std::string_view part = get_utf8_prefix(remaining_text_, TextReader::kBlockSize);
    remaining_text_.remove_prefix(part.size());
    return Part{part, remaining_text_.empty()};
  }

  std::string get_location() const override { return records_.get_location(); }

 private:
  DataOptions options_;
  SchemaReader records_;
  std::string_view remaining_text_;
};

}  // namespace

LineReader::LineReader(const Source& source)
    : reader_(std::make_unique<SeparatedTextReader>(source, "\n")) {}

bool LineReader::next() {
  text_.clear();
  ++line_number_;
  while (const auto part = reader_->next()) {
    append_to_record(part->text, text_, [&] { return get_location(); });
    if (!part->ends_document) continue;
    // Joining files leaves each one's byte order mark at the start of a line.
    if (text_.starts_with("\uFEFF")) text_.erase(0, 3);
    if (!is_blank(text_)) return true;
    text_.clear();
    ++line_number_;
  }
  return false;
}

std::string LineReader::get_location() const {
  return std::format("{}:{}", reader_->get_location(), line_number_);
}

std::unique_ptr<DocumentReader> open_document_reader(const Source& source,
                                                     const DataOptions& options) {
  if (source.format == Format::kText) {
    return std::make_unique<SeparatedTextReader>(source, options.separator);
  }
  // Only these options matter to a reader of documents; the others may have long lists of paths.
  const Objective objective =
      options.objective == Objective::kAuto ? Objective::kCausal : options.objective;
  return std::make_unique<RecordDocumentReader>(source,
                                                DataOptions{.objective = objective,
                                                            .field = options.field,
                                                            .ignore_fields = options.ignore_fields,
                                                            .version = options.version});
}

std::unique_ptr<RecordReader> open_record_reader(const Source& source, std::vector<Field> fields) {
  return std::make_unique<NamedFieldReader>(source, std::move(fields));
}

std::string make_excerpt(std::string_view text) {
  std::string prefix(get_utf8_prefix(text, 100));
  std::ranges::replace_if(prefix, [](unsigned char c) { return c < ' '; }, ' ');
  return prefix.size() < text.size() ? prefix + "..." : prefix;
}

void append_to_record(std::string_view part, std::string& record,
                      const std::function<std::string()>& get_location) {
  if (record.size() + part.size() > kMaxRecordSize) {
    throw UserError("{}: the record is over {}; split it, or store it as a text file",
                    get_location(), format_bytes(kMaxRecordSize));
  }
  // Untouched pages use no memory, whereas a reallocation near the limit would need three times the
  // size.
  if (record.size() > kMaxRecordSize / 16) record.reserve(kMaxRecordSize);
  record += part;
}

bool is_blank(std::string_view text) {
  return text.find_first_not_of(" \t\n\v\f\r") == std::string_view::npos;
}

}  // namespace tandem::data
