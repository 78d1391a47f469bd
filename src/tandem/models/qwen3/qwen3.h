#pragma once

#include "tandem/models/family.h"

namespace tandem::models::qwen3 {

Family make_family();

}  // namespace tandem::models::qwen3
