#pragma once

#include <functional>
#include <string>

#include <nlohmann/json_fwd.hpp>

namespace tandem::eval {

// Renders a template with a record's fields, which are never parsed as templates themselves.
// `location` identifies the record in messages.
using Template =
    std::function<std::string(const nlohmann::json& record, const std::string& location)>;

// Inja's syntax, with the additional functions `sub`, `findall`, `strip`, `sentence_case` and
// `index`. `name` identifies the template in messages.
Template compile_template(const std::string& text, const std::string& name);

}  // namespace tandem::eval
