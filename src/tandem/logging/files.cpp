#include "tandem/logging/files.h"

#include "tandem/core/strings.h"
#include "tandem/core/yaml.h"
#include "tandem/io/remote.h"

namespace tandem::logging {
namespace {

std::string get_redacted_scalar(const YAML::Node& node) {
  return node.IsScalar() ? io::redact_secrets(node.Scalar()) : "";
}

void flatten(const YAML::Node& node, const std::string& key, int depth,
             std::map<std::string, std::string>& values) {
  constexpr int kMaxDepth = 3;
  if (node.IsMap() && depth < kMaxDepth) {
    for (const auto& entry : node) {
      flatten(entry.second, (key.empty() ? "" : key + '.') + entry.first.Scalar(), depth + 1,
              values);
    }
  } else if (node.IsSequence()) {
    Strings items;
    for (const YAML::Node& item : node) items.push_back(get_redacted_scalar(item));
    values[key] = join(items);
  } else {
    values[key] = get_redacted_scalar(node);
  }
}

}  // namespace

std::map<std::string, std::string> get_redacted_values(const std::string& yaml,
                                                       const std::string& source) {
  std::map<std::string, std::string> values;
  flatten(parse_yaml(yaml, source), "", 0, values);
  return values;
}

}  // namespace tandem::logging
