#pragma once

#include "tandem/models/family.h"

namespace tandem::models::t5 {

Family make_family();

std::vector<WeightMapping> get_weight_mappings(Model& model);

}  // namespace tandem::models::t5
