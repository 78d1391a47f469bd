#include "tandem/tools/report/page.h"

#include <format>

#include <nlohmann/json.hpp>

#include "tandem/tools/report/report_data.h"

namespace tandem::report {
namespace {

const std::map<std::string_view, std::string_view> kAssets = {
#include "report_assets.inc"
};

constexpr std::string_view kPagePrefix =
    "<!doctype html>\n<meta charset=\"utf-8\">\n<title>Tandem report</title>\n";

}  // namespace

std::string render_page(const Strings& runs, double reload_seconds) {
  nlohmann::ordered_json report_data = {{"reload", reload_seconds}};
  for (const std::string& run : runs) report_data["runs"].push_back(build_report_data(run));
  // With no `<`, nothing in the data can end its element.
  std::string data;
  for (const char c : report_data.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)) {
    c == '<' ? data += "\\u003c" : data += c;
  }
  return std::format(R"({}<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<style>{}</style>
<main></main>
<script type="application/json" id="data">{}</script>
<script>{}{}</script>
)",
                     kPagePrefix, kAssets.at("report.css"), data, kAssets.at("chart.js"),
                     kAssets.at("report.js"));
}

bool is_report_page(std::string_view text) { return text.starts_with(kPagePrefix); }

}  // namespace tandem::report
