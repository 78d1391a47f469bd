#include <limits>

#include "tandem/kernels/cpu/attention/attention_task.h"
#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/elementwise/rows.h"

namespace tandem::kernels::cpu {
namespace {

// Key and query blocks start at multiples of their size for any partition into tasks, which fixes
// the order of every sum.
constexpr int64_t kKeyBlockSize = 512;
constexpr int64_t kMinQueries = 8 * kQueryBlockSize,
                  kMaxQueries = 88 * kQueryBlockSize;  // of a task

void forward(const AttentionTask& task) {
  const Attention& op = *task.op;
  const int64_t head_size = op.head_size, first_query = task.queries.begin,
                query_count = task.queries.size();
  const Range keys = task.get_visible_keys(task.queries, task.keys);
  const int64_t max_keys = std::min(task.get_key_block_size(kKeyBlockSize), keys.size());
  const Matrix q = task.get_query_matrix(op.q), k = task.get_key_matrix(op.k),
               v = task.get_key_matrix(op.v);
  const Matrix out = task.get_query_matrix(op.out);

  Scratch scratch;
  const Matrix q_rows = scratch.allocate_matrix(op.type, kQueryBlockSize, head_size);
  const Panels k_panels(scratch, op.type, max_keys, head_size);
  const Panels v_panels(scratch, op.type, head_size, max_keys);
  const Matrix scores = scratch.allocate_matrix(Type::kFloat32, kQueryBlockSize, max_keys);
  const Matrix weights = scratch.allocate_matrix(op.type, kQueryBlockSize, max_keys + 1);
  const Matrix sums = scratch.allocate_matrix(Type::kFloat32, query_count, head_size);
  auto* softmax_states = scratch.allocate<OnlineSoftmaxState>(query_count);
  set_zero(sums, query_count, head_size);
  std::fill_n(softmax_states, query_count,
              OnlineSoftmaxState{std::numeric_limits<float>::lowest(), 0});

  for_each_block(keys, task.get_key_block_size(kKeyBlockSize), [&](Range key_block) {
    if (task.get_visible_keys(task.queries, key_block).size() == 0) return;
    if (query_count <
        kQueryBlockSize) {  // too little work to hide a later prefetch, as in generation
      task.prefetch_rows(k, key_block);
      task.prefetch_rows(v, key_block);
    }
    pack_right({k.at(key_block.begin)}, key_block.size(), head_size, k_panels);
    pack_right({v.at(key_block.begin), true}, head_size, key_block.size(), v_panels);
    for_each_block(task.queries, kQueryBlockSize, [&](Range query_block) {
      const Range visible_keys = task.get_visible_keys(query_block, key_block);
      if (visible_keys.size() == 0) return;
      const int64_t row = query_block.begin - first_query;
      const Range next_keys =
          keys.get_subrange(key_block.end + row, row < kKeyBlockSize ? kQueryBlockSize : 0);
      task.prefetch_rows(q, task.queries.get_subrange(query_block.end, kQueryBlockSize));
      task.prefetch_rows(out, query_block);
      task.prefetch_rows(k, next_keys);
      task.prefetch_rows(v, next_keys);

      pack_left({q.at(query_block.begin)}, query_block.size(), head_size, q_rows);
      const Matrix query_block_sums = sums.at(row);
      softmax_tile(task.compute_scores(query_block, visible_keys, q_rows, k_panels, scores),
                   softmax_states + row, weights, query_block_sums);
      set_zero(weights.at(0, visible_keys.size()), query_block.size(), visible_keys.size() % 2);
      run_block_gemm(weights, v_panels, {query_block.size(), head_size, visible_keys.size()},
                     query_block_sums, query_block_sums);
    });
  });
  finish_softmax(op, query_count, softmax_states, sums, out.at(first_query),
                 task.get_log_sum_exp().at(first_query));
}

// Creates about four tasks per thread, each with enough queries to amortize packing the keys.
void split_head_task(AttentionTask head_task, int64_t thread_work, AttentionTasks& tasks) {
  const int64_t query_count =
      round_up(thread_work / 4 / std::max<int64_t>(head_task.keys.size(), 1), kQueryBlockSize);
  for_each_block(head_task.queries, std::clamp(query_count, kMinQueries, kMaxQueries),
                 [&](Range queries) {
                   tasks.push_back(head_task);
                   tasks.back().queries = queries;
                 });
}

}  // namespace

int64_t CpuBackend::get_attention_saved_size(const Attention& op) const {
  return op.get_token_count() * op.head_count;
}

void CpuBackend::attention(const Attention& op) { run_attention(op, split_head_task, forward); }

}  // namespace tandem::kernels::cpu
