// Access by name to the fields of one record.
#pragma once

#include <deque>
#include <nlohmann/json_fwd.hpp>

#include "tandem/data/readers/record_cursor.h"

namespace tandem::data {

// Whether `field_name` is `cell_name`, or a dotted path into it such as `meta.body`.
bool is_field_in_cell(std::string_view field_name, std::string_view cell_name);

// A record cursor, with the current record's fields converted on request.
class RecordFields {
 public:
  RecordFields(const Source& source, FieldFilter filter)
      : cursor_(open_record_cursor(source, std::move(filter))) {}

  // Advances to the next record, which invalidates all views. Returns false at the end.
  bool next();

  std::span<const Cell> cells() const { return cells_; }
  std::string get_location() const { return cursor_->get_location(); }
  // "id, body"
  std::string format_names() const;

  // Null if no selected field has this name or dotted path. With `ignore_case`, another spelling
  // matches if the exact one is absent.
  const Cell* find(std::string_view name, bool ignore_case = false);

  // Null is "". A number or boolean is an error unless `allow_scalar`. `option` is the option that
  // selects the field, for messages.
  std::string_view get_text(const Cell& cell, std::string_view option, bool allow_scalar) const;

  nlohmann::json get_json(const Cell& cell) const;

 private:
  const Cell* find_member(const Cell& parent, std::string_view name);

  std::unique_ptr<RecordCursor> cursor_;
  std::span<const Cell> cells_;
  // The results of `find_member` for the current record, and the strings that they view.
  std::deque<Cell> members_;
  std::deque<std::string> member_strings_;
};

}  // namespace tandem::data
