#pragma once

#include "tandem/core/options.h"

namespace tandem::report {

// Renders a self-contained HTML page that compares `runs`. If `reload_seconds` is above 0, the
// browser reloads it at that interval.
std::string render_page(const Strings& runs, double reload_seconds);

// Whether `text` is a page from `render_page`.
bool is_report_page(std::string_view text);

}  // namespace tandem::report
