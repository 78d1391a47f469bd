#pragma once

#include "tandem/models/family.h"

namespace tandem::models::albert {

Family make_family();
// sahajBERT's LeanAlbert.
Family make_lean_family();

std::vector<WeightMapping> get_weight_mappings(Model& model);

}  // namespace tandem::models::albert
