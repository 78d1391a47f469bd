#include "tandem/data/readers/record_fields.h"

#include <simdjson.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"

namespace tandem::data {

bool is_field_in_cell(std::string_view field_name, std::string_view cell_name) {
  return equals_ignore_case(field_name.substr(0, cell_name.size()), cell_name) &&
         (field_name.size() == cell_name.size() || field_name[cell_name.size()] == '.');
}

bool RecordFields::next() {
  members_.clear();
  member_strings_.clear();
  const auto cells = cursor_->next();
  cells_ = cells.value_or(std::span<const Cell>());
  return cells.has_value();
}

std::string RecordFields::format_names() const {
  Strings names;
  for (const Cell& cell : cells_) names.emplace_back(cell.name);
  return make_excerpt(join(names));
}

const Cell* RecordFields::find(std::string_view name, bool ignore_case) {
  const Cell* inexact = nullptr;
  // Of repeated JSON keys, the last one counts.
  for (const Cell& cell : cells_ | std::views::reverse) {
    if (cell.type == Cell::Type::kUnselected) continue;
    if (cell.name == name) return &cell;
    if (ignore_case && equals_ignore_case(cell.name, name)) inexact = &cell;
  }
  if (inexact != nullptr || !name.contains('.')) return inexact;
  for (const Cell& cell : cells_) {
    if (cell.name.size() >= name.size() || !is_field_in_cell(name, cell.name)) continue;
    if (cell.type == Cell::Type::kNull) return &cell;
    if (cell.type == Cell::Type::kNested) return find_member(cell, name);
  }
  return nullptr;
}

const Cell* RecordFields::find_member(const Cell& parent, std::string_view name) {
  const nlohmann::json root = get_json(parent);
  const nlohmann::json* value = &root;
  for (const auto key : std::views::split(name.substr(parent.name.size() + 1), '.')) {
    if (value->is_null()) break;
    const auto member = value->find(std::string_view(key));
    if (member == value->end()) return nullptr;
    value = &*member;
  }
  Cell& cell = members_.emplace_back(member_strings_.emplace_back(name), Cell::Type::kNull);
  if (value->is_null()) return &cell;
  cell.type = value->is_string()       ? Cell::Type::kText
              : value->is_structured() ? Cell::Type::kNested
                                       : Cell::Type::kScalar;
  cell.value =
      member_strings_.emplace_back(value->is_string() ? value->get<std::string>() : value->dump());
  return &cell;
}

std::string_view RecordFields::get_text(const Cell& cell, std::string_view option,
                                        bool allow_scalar) const {
  if (cell.type == Cell::Type::kBytes && !simdjson::validate_utf8(cell.value)) {
    throw UserError("{}: the column '{}' is not UTF-8; it must be text, or {} must name another",
                    get_location(), cell.name, option);
  }
  if (cell.type == Cell::Type::kNested || (cell.type == Cell::Type::kScalar && !allow_scalar)) {
    throw UserError("{}: the field '{}' is {}; it must be text, or {} must name another",
                    get_location(), cell.name, make_excerpt(cell.value), option);
  }
  // A null data pointer would mean an absent field; see `is_absent`.
  return cell.value.empty() ? "" : cell.value;
}

nlohmann::json RecordFields::get_json(const Cell& cell) const {
  if (cell.type == Cell::Type::kScalar || cell.type == Cell::Type::kNested) {
    return io::parse_json(cell.value, get_location());
  }
  const bool is_text = cell.type == Cell::Type::kText ||
                       (cell.type == Cell::Type::kBytes && simdjson::validate_utf8(cell.value));
  return is_text ? nlohmann::json(cell.value) : nlohmann::json();
}

}  // namespace tandem::data
