// Parquet and Arrow IPC files, read a record batch at a time and only in the selected columns.
#include "tandem/data/readers/record_cursor.h"

#if TANDEM_ARROW
#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/exception.h>
#include <simdjson.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tandem/core/error.h"

namespace tandem::data {
namespace {

template <typename T>
T get_value_or_throw(arrow::Result<T> result) {
  PARQUET_THROW_NOT_OK(result.status());
  return std::move(result).ValueUnsafe();
}

template <typename ArrayType>
const ArrayType& cast_array(const arrow::Array& array) {
  return static_cast<const ArrayType&>(array);
}

void append_json(const arrow::Array& array, int64_t index, std::string& json);

template <typename ArrayType>
Cell format_list(const ArrayType& lists, int64_t index, std::string& buffer) {
  buffer = '[';
  for (int64_t i = 0; i < lists.value_length(index); ++i) {
    if (i > 0) buffer += ',';
    append_json(*lists.values(), lists.value_offset(index) + i, buffer);
  }
  return {{}, Cell::Type::kNested, buffer += ']'};
}

Cell format_struct(const arrow::StructArray& structs, int64_t index, std::string& buffer) {
  buffer = '{';
  for (int i = 0; i < structs.num_fields(); ++i) {
    if (i > 0) buffer += ',';
    (buffer += nlohmann::json(structs.type()->field(i)->name()).dump()) += ':';
    append_json(*structs.field(i), index, buffer);
  }
  return {{}, Cell::Type::kNested, buffer += '}'};
}

// A value of the arrow.json extension type, or a scalar as Arrow prints it.
Cell parse_json_cell(std::string_view json, std::string& buffer) {
  if (!nlohmann::json::accept(json)) return {{}, Cell::Type::kBytes, buffer = json};
  const char first = json[json.find_first_not_of(" \t\r\n")];
  if (first == 'n') return {{}, Cell::Type::kNull};
  if (first == '"')
    return {{}, Cell::Type::kText, buffer = nlohmann::json::parse(json).get<std::string>()};
  return {
      {}, first == '[' || first == '{' ? Cell::Type::kNested : Cell::Type::kScalar, buffer = json};
}

// The value is a view of `array` or of `buffer`. The name is left empty.
Cell get_cell(const arrow::Array& array, int64_t index, std::string& buffer) {
  if (array.IsNull(index)) return {{}, Cell::Type::kNull};
  const auto make_string = [](std::string_view bytes) {
    return Cell{{}, simdjson::validate_utf8(bytes) ? Cell::Type::kText : Cell::Type::kBytes, bytes};
  };
  const auto make_integer = [&](int64_t number) {
    return Cell{{}, Cell::Type::kScalar, buffer = std::to_string(number)};
  };
  switch (array.type_id()) {
    case arrow::Type::STRING:
      return make_string(cast_array<arrow::StringArray>(array).GetView(index));
    case arrow::Type::LARGE_STRING:
      return make_string(cast_array<arrow::LargeStringArray>(array).GetView(index));
    case arrow::Type::INT32:
      return make_integer(cast_array<arrow::Int32Array>(array).Value(index));
    case arrow::Type::INT64:
      return make_integer(cast_array<arrow::Int64Array>(array).Value(index));
    case arrow::Type::INT16:
      return make_integer(cast_array<arrow::Int16Array>(array).Value(index));
    case arrow::Type::INT8:
      return make_integer(cast_array<arrow::Int8Array>(array).Value(index));
    case arrow::Type::LIST:
    case arrow::Type::MAP:
      return format_list(cast_array<arrow::ListArray>(array), index, buffer);
    case arrow::Type::LARGE_LIST:
      return format_list(cast_array<arrow::LargeListArray>(array), index, buffer);
    case arrow::Type::FIXED_SIZE_LIST:
      return format_list(cast_array<arrow::FixedSizeListArray>(array), index, buffer);
    case arrow::Type::STRUCT:
      return format_struct(cast_array<arrow::StructArray>(array), index, buffer);
    case arrow::Type::DICTIONARY: {
      const auto& encoded = cast_array<arrow::DictionaryArray>(array);
      return get_cell(*encoded.dictionary(), encoded.GetValueIndex(index), buffer);
    }
    case arrow::Type::EXTENSION: {
      const auto& extension = cast_array<arrow::ExtensionArray>(array);
      const Cell stored = get_cell(*extension.storage(), index, buffer);
      const bool is_json = extension.extension_type()->extension_name() == "arrow.json";
      return is_json ? parse_json_cell(stored.value, buffer) : stored;
    }
    default:
      break;
  }
  // The remaining types are rare in training data, and take the slow path through a Scalar.
  const auto scalar = get_value_or_throw(array.GetScalar(index));
  if (const auto* binary = dynamic_cast<const arrow::BaseBinaryScalar*>(scalar.get())) {
    return {{}, Cell::Type::kBytes, buffer = binary->view()};
  }
  const std::string text = scalar->ToString();
  return text == "nan" ? Cell{{}, Cell::Type::kNull} : parse_json_cell(text, buffer);
}

// Bytes that are not UTF-8, such as an image's, become null.
void append_json(const arrow::Array& array, int64_t index, std::string& json) {
  std::string buffer;
  const Cell cell = get_cell(array, index, buffer);
  if (cell.type == Cell::Type::kScalar || cell.type == Cell::Type::kNested) {
    json += cell.value;
  } else if (cell.type != Cell::Type::kNull && simdjson::validate_utf8(cell.value)) {
    json += nlohmann::json(cell.value).dump();
  } else {
    json += "null";
  }
}

void append_leaf_columns(const parquet::arrow::SchemaField& field, std::vector<int>& columns) {
  if (field.is_leaf()) columns.push_back(field.column_index);
  for (const auto& child : field.children) append_leaf_columns(child, columns);
}

// About 4 MiB of the row group with the largest rows.
int64_t choose_batch_size(const parquet::FileMetaData& metadata) {
  int64_t batch_size = 1024;
  for (int i = 0; i < metadata.num_row_groups(); ++i) {
    const auto group = metadata.RowGroup(i);
    if (group->num_rows() <= 0) continue;
    const int64_t row_size = std::max<int64_t>(1, group->total_byte_size() / group->num_rows());
    batch_size = std::clamp<int64_t>((4 << 20) / row_size, 1, batch_size);
  }
  return batch_size;
}

class ColumnarCursor final : public RecordCursor {
 public:
  ColumnarCursor(const Source& source, const FieldFilter& filter)
      : name_(source.name()), is_parquet_(source.format == Format::kParquet) {
    try {
      is_parquet_ ? open_parquet(source.path, filter) : open_ipc(source.path, filter);
    } catch (const parquet::ParquetException& error) {
      throw make_read_error(name_, error);
    }
    buffers_.resize(selected_columns_.size());
  }

  std::optional<std::span<const Cell>> next() override try {
    while (batch_ == nullptr || batch_row_ == batch_->num_rows()) {
      batch_ = read_batch_();
      batch_row_ = 0;
      if (batch_ == nullptr) return std::nullopt;
      // An IPC file's offsets are used as they are stored.
      if (!is_parquet_) PARQUET_THROW_NOT_OK(batch_->ValidateFull());
    }
    for (size_t i = 0; i < selected_columns_.size(); ++i) {
      const int column = selected_columns_[i];
      Cell& cell = cells_[column];
      cell = get_cell(*batch_->column(is_parquet_ ? static_cast<int>(i) : column), batch_row_,
                      buffers_[i]);
      cell.name = schema_->field(column)->name();
    }
    ++batch_row_;
    ++row_number_;
    return cells_;
  } catch (const parquet::ParquetException& error) {
    throw make_read_error(get_location(), error);
  }

  std::string get_location() const override {
    return std::format("{}, row {}", name_, row_number_);
  }

 private:
  UserError make_read_error(const std::string& location, const std::exception& error) const {
    return UserError("{} cannot be read as {} ({:.200}); is it corrupt or truncated?", location,
                     is_parquet_ ? "Parquet" : "Arrow", error.what());
  }

  void select_columns(std::shared_ptr<arrow::Schema> schema, const FieldFilter& filter) {
    schema_ = std::move(schema);
    for (int column = 0; column < schema_->num_fields(); ++column) {
      cells_.push_back({schema_->field(column)->name()});
      if (filter(cells_.back().name)) selected_columns_.push_back(column);
    }
  }

  void open_parquet(const io::Path& path, const FieldFilter& filter) {
    parquet::ReaderProperties page_properties;
    // Otherwise a column's entire row group is read at once.
    page_properties.enable_buffered_stream();
    page_properties.set_page_checksum_verification(true);
    parquet::arrow::FileReaderBuilder builder;
    PARQUET_THROW_NOT_OK(builder.OpenFile(path, /*memory_map=*/false, page_properties));
    const auto metadata = builder.raw_reader()->metadata();
    parquet::ArrowReaderProperties properties;
    properties.set_batch_size(choose_batch_size(*metadata));
    properties.set_pre_buffer(false);
    properties.set_arrow_extensions_enabled(true);
    parquet_file_ = get_value_or_throw(builder.properties(properties)->Build());

    std::shared_ptr<arrow::Schema> schema;
    PARQUET_THROW_NOT_OK(parquet_file_->GetSchema(&schema));
    select_columns(schema, filter);
    std::vector<int> leaf_columns;
    for (const int column : selected_columns_) {
      append_leaf_columns(parquet_file_->manifest().schema_fields[column], leaf_columns);
    }
    // One row group at a time: a batch of a nested dictionary column cannot span two.
    read_batch_ = [this, leaf_columns, group = 0,
                   batches = std::shared_ptr<arrow::RecordBatchReader>()]() mutable {
      while (true) {
        auto batch = batches ? get_value_or_throw(batches->Next()) : nullptr;
        if (batch != nullptr || group == parquet_file_->num_row_groups()) return batch;
        batches = get_value_or_throw(parquet_file_->GetRecordBatchReader({group++}, leaf_columns));
      }
    };
  }

  // `datasets` writes the stream format. The file format is also known as Feather.
  void open_ipc(const io::Path& path, const FieldFilter& filter) {
    const auto file = get_value_or_throw(arrow::io::ReadableFile::Open(path));
    auto options = arrow::ipc::IpcReadOptions::Defaults();
    options.use_threads = false;
    constexpr std::string_view kFileMagic = "ARROW1";
    if (get_value_or_throw(file->Read(kFileMagic.size()))->ToString() == kFileMagic) {
      const auto reader =
          get_value_or_throw(arrow::ipc::RecordBatchFileReader::Open(file, options));
      select_columns(reader->schema(), filter);
      read_batch_ = [reader, index = 0]() mutable {
        return index < reader->num_record_batches()
                   ? get_value_or_throw(reader->ReadRecordBatch(index++))
                   : nullptr;
      };
      return;
    }
    PARQUET_THROW_NOT_OK(file->Seek(0));
    const auto reader =
        get_value_or_throw(arrow::ipc::RecordBatchStreamReader::Open(file, options));
    select_columns(reader->schema(), filter);
    read_batch_ = [reader] { return get_value_or_throw(reader->Next()); };
  }

  std::string name_;
  bool is_parquet_;
  std::unique_ptr<parquet::arrow::FileReader> parquet_file_;
  std::shared_ptr<arrow::Schema> schema_;
  std::vector<int> selected_columns_;
  // Returns null at the end. A Parquet batch has only the selected columns, an IPC batch all.
  std::function<std::shared_ptr<arrow::RecordBatch>()> read_batch_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t batch_row_ = 0, row_number_ = 0;
  std::vector<Cell> cells_;
  Strings buffers_;  // one per selected column
};

}  // namespace

std::unique_ptr<RecordCursor> open_columnar_cursor(const Source& source,
                                                   const FieldFilter& filter) {
  return std::make_unique<ColumnarCursor>(source, filter);
}

}  // namespace tandem::data
#endif
