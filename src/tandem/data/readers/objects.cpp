#include "tandem/data/readers/objects.h"

#include <simdjson.h>

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"
#include "tandem/data/readers/record_fields.h"
#include "tandem/data/readers/text_reader.h"

namespace tandem::data {
namespace {

using nlohmann::json;

class CursorObjectReader final : public ObjectReader {
 public:
  explicit CursorObjectReader(const Source& source)
      : record_(source, [](std::string_view) { return true; }) {}

  std::optional<json> next() override {
    if (!record_.next()) return std::nullopt;
    json object = json::object();
    for (const Cell& cell : record_.cells()) object[cell.name] = record_.get_json(cell);
    return object;
  }
  std::string get_location() const override { return record_.get_location(); }

 private:
  RecordFields record_;
};

class JsonFileObjectReader final : public ObjectReader {
 public:
  JsonFileObjectReader(std::string name, json list)
      : name_(std::move(name)), list_(std::move(list)) {}

  std::optional<json> next() override {
    if (record_count_ == list_.size()) return std::nullopt;
    json& record = list_[record_count_++];
    if (!record.is_object()) throw UserError("{}: a record must be a JSON object", get_location());
    return std::move(record);
  }
  std::string get_location() const override {
    return std::format("{}, record {}", name_, record_count_);
  }

 private:
  std::string name_;
  json list_;
  size_t record_count_ = 0;
};

// A map's values, in the order of its text. nlohmann's ordered map takes quadratic time to fill.
json get_values_in_order(json map, std::string& text) {
  json list = json::array();
  simdjson::ondemand::parser parser;
  simdjson::ondemand::document document = parser.iterate(simdjson::pad(text));
  for (auto field : document.get_object()) {
    const auto found = map.find(field.unescaped_key().value());
    if (found == map.end()) continue;  // a repeated key
    list.push_back(std::move(*found));
    map.erase(found);
  }
  return list;
}

// Whether the file is a single JSON value. In JSONL the first line is a complete record, whose
// fields are not all objects.
bool is_single_json_value(const Source& source) {
  LineReader lines(source);
  if (!lines.next()) return false;
  if (!json::accept(lines.text())) return lines.text().find_first_of("[{") != std::string::npos;
  const json first = io::parse_json(lines.text(), lines.get_location());
  return !lines.next() && first.is_structured() && std::ranges::all_of(first, &json::is_object);
}

}  // namespace

std::unique_ptr<ObjectReader> open_object_reader(const Source& source) {
  if (source.format != Format::kJsonl || get_extension(source.name()) != ".json" ||
      is_json_array(source.path) || !is_single_json_value(source)) {
    return std::make_unique<CursorObjectReader>(source);
  }
  std::string text;
  for (TextReader reader(source.path); reader.append_to(text);) {
    if (text.size() <= kMaxRecordSize) continue;
    throw UserError("{} is over {}; convert it to JSONL", source.name(),
                    format_bytes(kMaxRecordSize));
  }
  json root = io::parse_json(text, source.name());
  if (root.is_object()) root = get_values_in_order(std::move(root), text);
  return std::make_unique<JsonFileObjectReader>(source.name(), std::move(root));
}

}  // namespace tandem::data
