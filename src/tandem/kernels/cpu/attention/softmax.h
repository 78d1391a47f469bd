// The element-wise steps of attention, each on one [queries, keys] tile.
#pragma once

#include <cstdint>

#include "tandem/kernels/cpu/gemm/matrix.h"

namespace tandem::kernels::cpu {

struct ScoreTile {
  const Attention& op;
  int64_t head;
  int64_t first_token;  // of the queries
  int64_t first_key;    // within the segment
  int64_t query_count, key_count;
  const Matrix& scores;  // q k' + bias in float32, unscaled; minus infinity where masked
};

// A query's online softmax over the keys so far: `sum` is the sum of exp(scale * (score - max)).
struct OnlineSoftmaxState {
  float max, sum;
};

// Adds the tile to `softmax_states` and writes its weights after dropout, neither normalized nor
// scaled. If a query's maximum increases, its row of `sums` (float32) is rescaled to match.
void softmax_tile(const ScoreTile& tile, OnlineSoftmaxState* softmax_states, const Matrix& weights,
                  const Matrix& sums);

// Normalizes the float32 `sums` into `out`. A query with no visible key gets zeros.
void finish_softmax(const Attention& op, int64_t query_count,
                    const OnlineSoftmaxState* softmax_states, const Matrix& sums, const Matrix& out,
                    const Matrix& log_sum_exp);

// The per-query statistics that the backward pass needs.
struct RowStatistics {
  float log_sum_exp;  // divided by the scale, so that it compares with the scores
  float out_dot;      // out . d_out, which equals weights . d_weights
};

void compute_row_statistics(const Attention& op, int64_t query_count, const Matrix& out,
                            const Matrix& d_out, const Matrix& log_sum_exp, RowStatistics* rows);

// Writes the weights after dropout, and the gradient of q k'. `d_weights` is float32, as is
// `d_bias`, to which that gradient is also added unless it is empty.
void softmax_tile_backward(const ScoreTile& tile, const RowStatistics* rows,
                           const Matrix& d_weights, const Matrix& weights, const Matrix& d_scores,
                           const Matrix& d_bias);

}  // namespace tandem::kernels::cpu
