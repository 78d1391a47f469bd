#pragma once

#include <yaml-cpp/yaml.h>

#include <string>

namespace tandem {

// Parses `text`, which must contain a single document; `source` names the file in messages.
YAML::Node parse_yaml(std::string text, const std::string& source);

}  // namespace tandem
