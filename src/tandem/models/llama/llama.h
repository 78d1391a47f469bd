#pragma once

#include "tandem/models/family.h"

namespace tandem::models::llama {

Family make_family();

}  // namespace tandem::models::llama
