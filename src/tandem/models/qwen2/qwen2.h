#pragma once

#include "tandem/models/family.h"

namespace tandem::models::qwen2 {

Family make_family();

}  // namespace tandem::models::qwen2
