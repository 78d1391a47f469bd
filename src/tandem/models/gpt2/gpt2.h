#pragma once

#include "tandem/models/family.h"

namespace tandem::models::gpt2 {

Family make_family();

std::vector<WeightMapping> get_weight_mappings(Model& model);

}  // namespace tandem::models::gpt2
