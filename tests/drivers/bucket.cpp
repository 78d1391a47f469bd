// probe_bucket URL CALL...: runs the io::Bucket calls concurrently, one thread each, and prints
// their results as JSON. A call is a JSON list, such as ["copy", "a", "b"].
#include "tandem/io/storage/bucket.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "tandem/core/error.h"

namespace {

using nlohmann::json;

json run_call(const tandem::io::Bucket& bucket, const std::vector<std::string>& arguments) {
  const std::string &name = arguments.at(0), &first = arguments.at(1), &last = arguments.back();
  if (name == "list") return bucket.list(first);
  if (name == "read") {
    const auto bytes = bucket.read(first);
    return bytes ? json(*bytes) : json();
  }
  if (name == "upload") bucket.upload(first, last);
  if (name == "write") bucket.write(first, last);
  if (name == "copy") bucket.copy(first, last);
  if (name == "download") bucket.download(first, last);
  if (name == "remove") bucket.remove(first);
  if (name == "remove_prefix") bucket.remove_prefix(first);
  return {};
}

}  // namespace

int main(int argc, char** argv) try {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("probe"));
  const tandem::io::Bucket bucket(argv[1]);
  std::vector<std::future<json>> calls;
  for (int i = 2; i < argc; ++i) {
    calls.push_back(std::async(std::launch::async, run_call, bucket,
                               json::parse(argv[i]).get<std::vector<std::string>>()));
  }
  json results = json::array();
  for (auto& result : calls) results.push_back(result.get());
  std::cout << results << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return dynamic_cast<const tandem::UserError*>(&error) != nullptr ? 2 : 1;
}
