#include "tandem/logging/step_log.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

namespace tandem::logging {
namespace {

// Scans from the end, so that the time does not grow with the length of the run.
size_t compute_size_to_keep(std::string_view text, int64_t last_step) {
  text = text.substr(0, text.rfind('\n') + 1);
  while (!text.empty()) {
    const size_t start = text.substr(0, text.size() - 1).rfind('\n') + 1;
    const auto record =
        nlohmann::json::parse(text.substr(start), nullptr, /*allow_exceptions=*/false);
    if (record.contains("step") && record["step"] <= last_step) break;
    text = text.substr(0, start);
  }
  return text.size();
}

}  // namespace

StepLog::StepLog(const io::Path& path, int64_t last_step)
    : file_(path, O_WRONLY | O_CREAT | O_APPEND) {
  std::filesystem::resize_file(path, compute_size_to_keep(io::MappedFile(path).bytes(), last_step));
}

void StepLog::append(const nlohmann::ordered_json& record) {
  file_.write(record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

}  // namespace tandem::logging
