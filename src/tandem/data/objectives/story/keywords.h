#pragma once

#include <string_view>

#include "tandem/core/options.h"

namespace tandem::data {

// Returns the key phrases of an English paragraph in lower case, by descending score: 2 to 5,
// depending on its length, or fewer if it has no more. The method is RAKE (Rose et al., 2010).
Strings extract_keywords(std::string_view paragraph);

}  // namespace tandem::data
