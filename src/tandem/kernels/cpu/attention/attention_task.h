// Code shared by the forward and backward passes of attention. Scores are stored for one query
// block at a time: the forward pass uses an online softmax, and the backward pass recomputes them.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "tandem/kernels/cpu/attention/softmax.h"
#include "tandem/kernels/cpu/gemm/tile.h"

namespace tandem::kernels::cpu {

// A query block's scores fit in the L1 cache.
constexpr int64_t kQueryBlockSize = 2 * kTileRows;

// One head of one segment, or part of it. Query and key indices are relative to the segment.
struct AttentionTask {
  // [queries, head_size] and [keys, head_size], for the full segment.
  Matrix get_query_matrix(Heads heads) const {
    return get_head_matrix(heads, segment->query_begin);
  }
  Matrix get_key_matrix(Heads heads) const { return get_head_matrix(heads, segment->key_begin); }
  Matrix get_head_matrix(Heads heads, int64_t token) const {
    return Matrix(op->type, heads.data, heads.stride)
        .at(token, head / heads.queries_per_kv_head * op->head_size);
  }

  // [queries, 1]
  Matrix get_log_sum_exp() const {
    return Matrix(Type::kFloat32, op->saved_statistics, op->head_count)
        .at(segment->query_begin, head);
  }

  // The bias or its gradient as [queries, keys], with a row stride of -1.
  Matrix get_bias_matrix(const float* bias) const {
    const int64_t zero_distance_index =
        head * (2 * op->max_relative_distance + 1) + op->max_relative_distance;
    return Matrix(Type::kFloat32, bias, -1)
        .at(segment->key_length - segment->query_length, zero_distance_index);
  }

  // Truncates `key_block` after the last key that any query in `rows` attends to. The result is
  // empty if the local mask excludes the entire block.
  Range get_visible_keys(Range rows, Range key_block) const {
    if (!op->causal) return key_block;
    if (key_block.begin >= segment->prefix_length &&
        key_block.end <= get_first_visible_key(rows.begin))
      return {key_block.begin, key_block.begin};
    return {key_block.begin, std::clamp(rows.end + segment->key_length - segment->query_length,
                                        key_block.begin, key_block.end)};
  }

  // Negative for a prefix token.
  int64_t get_cell_index(int64_t query) const {
    return query + segment->key_length - segment->query_length - segment->prefix_length;
  }
  // The first key of the topmost grid row that `query` attends to; 0 or less if it attends to all
  // rows.
  int64_t get_first_visible_key(int64_t query) const {
    const LocalMask2d& local_mask = op->local_mask;
    if (local_mask.grid_size == 0) return 0;
    return segment->prefix_length +
           (get_cell_index(query) / local_mask.grid_size - local_mask.up) * local_mask.grid_size;
  }
  // A local mask excludes entire key blocks only if they are small.
  int64_t get_key_block_size(int64_t default_size) const {
    return op->local_mask.grid_size > 0 && op->local_mask.up < op->local_mask.grid_size
               ? 2 * kTileColumns
               : default_size;
  }

  // The approximate number of scores, including some masked ones.
  int64_t count_scores() const {
    return queries.size() *
           get_visible_keys(queries, {0, keys.end}).get_subrange(keys.begin, keys.size()).size();
  }

  // Both passes compute all scores here, so masks and biases are applied here. `k` contains the
  // keys starting at `key_block.begin`.
  ScoreTile compute_scores(Range query_block, Range key_block, const Matrix& q, const Panels& k,
                           const Matrix& scores) const;

  // A head's row stride is too large for the hardware prefetcher.
  void prefetch_rows(const Matrix& matrix, Range rows) const;

  const Attention* op;
  const Segment* segment;
  int64_t head;
  Range queries, keys;
  bool computes_query_gradients = true, computes_key_gradients = true;
};

using AttentionTasks = std::vector<AttentionTask>;

// Calls split(head task, score count per thread, tasks) to append the tasks for each head of each
// segment, then runs all tasks.
void run_attention(const Attention& op,
                   const std::function<void(AttentionTask, int64_t, AttentionTasks&)>& split,
                   const std::function<void(const AttentionTask&)>& run);

}  // namespace tandem::kernels::cpu
