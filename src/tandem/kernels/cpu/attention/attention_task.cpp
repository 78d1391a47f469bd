#include "tandem/kernels/cpu/attention/attention_task.h"

#include <limits>
#include <stdexcept>

namespace tandem::kernels::cpu {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Masks the earlier grid cells that the local mask excludes for `query`.
void apply_local_mask(const AttentionTask& task, int64_t query, Range key_block, float* scores) {
  const LocalMask2d& local_mask = task.op->local_mask;
  const int64_t cell = task.get_cell_index(query), prefix_length = task.segment->prefix_length;
  if (local_mask.grid_size == 0 || cell < 0) return;
  const auto mask_keys = [&](int64_t begin, int64_t end) {
    for (int64_t key = std::max(begin, key_block.begin); key < std::min(end, key_block.end);
         ++key) {
      scores[key - key_block.begin] = kMasked;
    }
  };
  const int64_t first = std::max(prefix_length, task.get_first_visible_key(query)),
                column = cell % local_mask.grid_size;
  mask_keys(prefix_length, first);
  for (int64_t row_begin = first; row_begin <= prefix_length + cell && row_begin < key_block.end;
       row_begin += local_mask.grid_size) {
    mask_keys(row_begin, row_begin + column - local_mask.left);
    mask_keys(row_begin + column + local_mask.right + 1, row_begin + local_mask.grid_size);
  }
}

}  // namespace

ScoreTile AttentionTask::compute_scores(Range query_block, Range key_block, const Matrix& q,
                                        const Panels& k, const Matrix& scores) const {
  run_block_gemm(q, k, {query_block.size(), key_block.size(), op->head_size},
                 get_bias_matrix(op->bias).at(query_block.begin, key_block.begin), scores);
  for (int64_t query = query_block.begin; query < query_block.end; ++query) {
    auto* row = scores.row<float>(query - query_block.begin);
    std::fill(row + get_visible_keys({query, query + 1}, key_block).size(), row + key_block.size(),
              kMasked);
    apply_local_mask(*this, query, key_block, row);
  }
  const int64_t first_token = segment->query_begin + query_block.begin;
  return {*op, head, first_token, key_block.begin, query_block.size(), key_block.size(), scores};
}

void AttentionTask::prefetch_rows(const Matrix& matrix, Range rows) const {
  Prefetcher({matrix.at(rows.begin)}, rows.size(), op->head_size).prefetch_lines();
}

void run_attention(const Attention& op,
                   const std::function<void(AttentionTask, int64_t, AttentionTasks&)>& split,
                   const std::function<void(const AttentionTask&)>& run) {
  if (!(op.scale > 0)) throw std::invalid_argument("attention needs a positive scale");
  AttentionTasks head_tasks, tasks;
  int64_t total_work = 0;
  for (const Segment& segment : op.segments) {
    for (int64_t head = 0; head < op.head_count; ++head) {
      head_tasks.push_back(
          {&op, &segment, head, {0, segment.query_length}, {0, segment.key_length}});
      total_work += head_tasks.back().count_scores();
    }
  }
  for (const AttentionTask& head : head_tasks)
    split(head, ceil_div(total_work, get_thread_count()), tasks);
  // The longest tasks start first, so that the threads finish together.
  std::ranges::stable_sort(tasks, std::greater(), &AttentionTask::count_scores);
  parallel_for(std::ssize(tasks), [&](int64_t index) { run(tasks[index]); });
}

}  // namespace tandem::kernels::cpu
