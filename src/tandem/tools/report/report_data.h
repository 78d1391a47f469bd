#pragma once

#include <string>

#include <nlohmann/json_fwd.hpp>

namespace tandem::report {

// The data that a report shows for the run in a directory or bucket. Its size does not grow with
// the run's length. See assets/report.js for the schema.
nlohmann::ordered_json build_report_data(const std::string& run);

}  // namespace tandem::report
