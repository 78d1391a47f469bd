#pragma once

#include <nlohmann/json.hpp>

#include "tandem/data/sources/sources.h"

namespace tandem::data {

// Reads complete records as JSON objects, including lists and nested fields.
class ObjectReader {
 public:
  virtual ~ObjectReader() = default;
  virtual std::optional<nlohmann::json> next() = 0;
  // The file and the line or row of the last record.
  virtual std::string get_location() const = 0;
};

// Any record format, or a `.json` file that is one map of records. The source must have been
// fetched.
std::unique_ptr<ObjectReader> open_object_reader(const Source& source);

}  // namespace tandem::data
