// probe_sources list|records|ids FORMAT FIELD,... PATH...: a line of JSON for each file or record.
#include "tandem/data/sources/sources.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <ranges>

#include "tandem/core/error.h"
#include "tandem/data/readers/documents.h"

int main(int argc, char** argv) try {
  using namespace tandem::data;
  using nlohmann::json;
  spdlog::set_default_logger(spdlog::stderr_logger_mt("probe"));
  const tandem::Strings arguments(argv + 1, argv + argc);
  const tandem::Strings formats = {
      "auto",      "text", "jsonl", "parquet", "tfrecord", "writing_prompts",
      "wikiplots", "csv",  "tsv",   "arrow",   "bin"};
  const auto format =
      static_cast<Format>(std::ranges::find(formats, arguments.at(1)) - formats.begin());
  std::vector<Field> fields;
  for (const auto name : std::views::split(arguments.at(2), ',')) {
    fields.push_back({{name.begin(), name.end()}});
  }
  const auto print_all = [](const auto& reader) {
    while (const auto record = reader->next()) std::cout << json(*record) << '\n';
  };

  for (const Source& source :
       find_sources({arguments.begin() + 3, arguments.end()}, "paths", format).files) {
    if (arguments[0] == "records") {
      print_all(open_record_reader(source, fields));
    } else if (arguments[0] == "ids") {
      print_all(open_tfrecord_reader(source, {.field = arguments[2]}));
    } else {
      std::cout << json{{"name", source.name()},
                        {"format", formats.at(static_cast<size_t>(source.format))},
                        {"identity", source.remote ? source.remote->fingerprint : ""}}
                << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return dynamic_cast<const tandem::UserError*>(&error) != nullptr ? 2 : 1;
}
