#pragma once

#include <nlohmann/json_fwd.hpp>

#include "tandem/data/options.h"

namespace tandem::data {

// Converts a list of OpenAI (`role`, `content`) or ShareGPT (`from`, `value`) messages. Throws
// UserError, starting with `location`, for a key or a role whose content would be lost.
tokenizer::Conversation parse_messages(const nlohmann::json& messages, const DataOptions& options,
                                       const std::string& location);

// Whether the value is null, or an empty string, list or object.
bool is_empty_value(const nlohmann::json& value);

}  // namespace tandem::data
