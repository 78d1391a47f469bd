#include "tandem/swarm/protocol/low_rank.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "tandem/kernels/cpu/threads.h"

namespace tandem::swarm {
namespace {

namespace cpu = kernels::cpu;

void add_scaled(const float* values, float factor, int64_t size, float* sum) {
  for (int64_t i = 0; i < size; ++i) sum[i] += factor * values[i];
}

}  // namespace

void LowRank::project(int64_t round, const float* matrix, const float* basis, float* factor) const {
  if (round % 2 == 1) {
    cpu::parallel_rows(rows, columns, [&](Range range) {
      for (int64_t row = range.begin; row < range.end; ++row) {
        const float* values = matrix + row * columns;
        for (int64_t r = 0; r < rank; ++r) {
          factor[r * rows + row] =
              std::transform_reduce(values, values + columns, basis + r * columns, 0.0F);
        }
      }
    });
    return;
  }
  std::fill_n(factor, rank * columns, 0);
  cpu::parallel_blocks(columns, 256, [&](Range range) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t r = 0; r < rank; ++r) {
        add_scaled(matrix + row * columns + range.begin, basis[r * rows + row], range.size(),
                   factor + r * columns + range.begin);
      }
    }
  });
}

void LowRank::expand(const float* p, const float* q, float sign, float* matrix) const {
  cpu::parallel_rows(rows, columns, [&](Range range) {
    for (int64_t row = range.begin; row < range.end; ++row) {
      for (int64_t r = 0; r < rank; ++r) {
        add_scaled(q + r * columns, sign * p[r * rows + row], columns, matrix + row * columns);
      }
    }
  });
}

// Gram-Schmidt, in double.
void LowRank::update_basis(int64_t round, const float* factor, RandomKey key, float* basis) const {
  const int64_t length = get_factor_size(round) / rank;
  std::vector<double> x(length);
  const auto norm = [&] {
    return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
  };
  const auto orthogonalize = [&](int64_t vector_count) {
    for (const float* unit = basis; unit < basis + vector_count * length; unit += length) {
      const double projection = std::inner_product(x.begin(), x.end(), unit, 0.0);
      for (int64_t i = 0; i < length; ++i) x[i] -= projection * unit[i];
    }
  };
  for (int64_t r = 0; r < rank; ++r) {
    std::copy_n(factor + r * length, length, x.begin());
    const double original_norm = norm();
    orthogonalize(r);
    if (!(norm() > 1e-3 * original_norm)) {
      for (int64_t i = 0; i < length; ++i) x[i] = key.uniform(r * length + i) - 0.5;
      orthogonalize(r);
    }
    std::ranges::transform(x, basis + r * length, [size = norm()](double v) { return v / size; });
  }
}

}  // namespace tandem::swarm
