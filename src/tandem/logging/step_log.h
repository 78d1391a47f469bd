#pragma once

#include <nlohmann/json_fwd.hpp>

#include "tandem/io/file.h"

namespace tandem::logging {

// A JSON Lines file whose records have an increasing `step`.
class StepLog {
 public:
  // Discards the records that an interrupted run wrote after `last_step`, and a truncated last
  // line.
  StepLog(const io::Path& path, int64_t last_step);

  // Readers see the line immediately.
  void append(const nlohmann::ordered_json& record);
  void sync() { file_.sync(); }

 private:
  io::File file_;
};

}  // namespace tandem::logging
