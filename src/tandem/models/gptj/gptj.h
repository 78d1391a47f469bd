#pragma once

#include "tandem/models/family.h"

namespace tandem::models::gptj {

Family make_family();
// The variants of mesh-transformer-jax that transformers' GPT-J lacks.
Family make_mesh_family();

std::vector<WeightMapping> get_weight_mappings(Model& model);

}  // namespace tandem::models::gptj
