// PowerSGD: a matrix M is sent as P = M Q in an odd round, and then as Q = Mᵀ P. Each sum,
// orthonormalized, is the next round's basis.
#pragma once

#include <algorithm>
#include <cstdint>

#include "tandem/core/random.h"

namespace tandem::swarm {

// Factors and bases are [rank, length]. All methods but `project` are bit-identical on every
// machine.
struct LowRank {
  int64_t rows, columns, rank;

  bool is_compressive() const { return 2 * rank * (rows + columns) <= rows * columns; }
  int64_t get_factor_size(int64_t round) const { return rank * (round % 2 == 1 ? rows : columns); }
  int64_t get_basis_size() const { return rank * std::max(rows, columns); }

  void project(int64_t round, const float* matrix, const float* basis, float* factor) const;
  // matrix += sign * P Qᵀ.
  void expand(const float* p, const float* q, float sign, float* matrix) const;
  // Computes the `basis` that follows `round`. Directions that `factor` does not span are random.
  void update_basis(int64_t round, const float* factor, RandomKey key, float* basis) const;
};

}  // namespace tandem::swarm
