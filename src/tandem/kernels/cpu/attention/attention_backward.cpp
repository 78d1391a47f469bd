#include "tandem/kernels/cpu/attention/attention_task.h"
#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/elementwise/rows.h"

namespace tandem::kernels::cpu {
namespace {

// Blocks start at multiples of their size for any partition into tasks, which fixes the order of
// every sum.
constexpr int64_t kKeyBlockSize = 256, kQueryTileSize = 8 * kQueryBlockSize;

// The bias gradient, accumulated separately for each segment, head and key block, so that no two
// tasks write to the same address.
class BiasGradientSums {
 public:
  explicit BiasGradientSums(const Attention& op) : op_(op) {
    if (op.bias == nullptr) return;
    int64_t size = 0;
    for (const Segment& segment : op.segments) {
      segment_offsets_.push_back(size);
      size +=
          op.head_count * ceil_div(segment.key_length, kKeyBlockSize) * count_diagonals(segment);
    }
    sums_ = scratch_.allocate<float>(size);
  }

  // Zeroes the sums of `key_block` and returns them as [queries, keys]; empty if there is no bias.
  Matrix reset_block(const AttentionTask& task, Range key_block) const {
    if (sums_ == nullptr) return {};
    float* sums = get_block_sums(task, key_block);
    std::fill_n(sums, count_diagonals(*task.segment), 0);
    return {Type::kFloat32, sums + task.segment->query_length - 1, -1};
  }

  void add_to_gradient() const {
    if (sums_ == nullptr) return;
    parallel_for(op_.head_count, [&](int64_t head) {
      for (const Segment& segment : op_.segments) {
        const AttentionTask task{&op_, &segment, head};
        for_each_block({0, segment.key_length}, kKeyBlockSize, [&](Range key_block) {
          const Matrix total =
              task.get_bias_matrix(op_.d_bias).at(segment.query_length - 1, key_block.begin);
          add_rows({Type::kFloat32, get_block_sums(task, key_block), 0}, 1,
                   segment.query_length + key_block.size() - 1, total.row<float>(0));
        });
      }
    });
  }

 private:
  static int64_t count_diagonals(const Segment& segment) {
    return segment.query_length + std::min(segment.key_length, kKeyBlockSize) - 1;
  }
  float* get_block_sums(const AttentionTask& task, Range key_block) const {
    const Segment& segment = *task.segment;
    const int64_t index =
        task.head * ceil_div(segment.key_length, kKeyBlockSize) + key_block.begin / kKeyBlockSize;
    return sums_ + segment_offsets_[&segment - op_.segments.data()] +
           index * count_diagonals(segment);
  }

  const Attention& op_;
  Scratch scratch_;
  std::vector<int64_t> segment_offsets_;
  float* sums_ = nullptr;
};

struct Gradients {
  Heads out, q, k, v;
  BiasGradientSums bias;
};

// The backward pass of one task. The key and value gradients are accumulated as [head_size, keys],
// so that the GEMM operands to transpose are q and d_out, not the larger tiles of weights.
class BackwardTask {
 public:
  BackwardTask(const AttentionTask& task, const Gradients& d) : task_(task), d_(d) {}

  void run() {
    const int64_t first_query = task_.queries.begin, query_count = task_.queries.size();
    task_.prefetch_rows(q_, task_.queries.get_subrange(first_query, kQueryTileSize));
    task_.prefetch_rows(k_, task_.keys.get_subrange(task_.keys.begin, kKeyBlockSize));
    task_.prefetch_rows(v_, task_.keys.get_subrange(task_.keys.begin, kKeyBlockSize));
    compute_row_statistics(op_, query_count, task_.get_query_matrix(op_.out).at(first_query),
                           d_out_.at(first_query), task_.get_log_sum_exp().at(first_query),
                           row_statistics_);
    if (task_.computes_query_gradients) set_zero(d_q_sums_, query_count, head_size_);
    for_each_block(task_.keys, task_.get_key_block_size(kKeyBlockSize),
                   [&](Range key_block) { run_key_block(key_block); });
    if (!task_.computes_query_gradients) return;
    convert(d_q_sums_, task_.get_query_matrix(d_.q).at(first_query), query_count, head_size_);
  }

 private:
  void run_key_block(Range key_block) {
    pack_right({k_.at(key_block.begin)}, key_block.size(), head_size_, k_panels_);
    pack_right({k_.at(key_block.begin), true}, head_size_, key_block.size(), k_transposed_);
    pack_right({v_.at(key_block.begin)}, key_block.size(), head_size_, v_panels_);
    set_zero(d_k_sums_, head_size_, key_block.size());
    set_zero(d_v_sums_, head_size_, key_block.size());
    if (task_.computes_key_gradients) d_bias_ = d_.bias.reset_block(task_, key_block);
    query_block_index_ = 0;
    for_each_block(task_.queries, kQueryTileSize, [&](Range rows) { run_tile(rows, key_block); });
    if (!task_.computes_key_gradients) return;
    store_transposed(d_k_sums_, key_block, d_.k);
    store_transposed(d_v_sums_, key_block, d_.v);
  }

  void run_tile(Range rows, Range key_block) {
    const Range keys = task_.get_visible_keys(rows, key_block);
    if (keys.size() == 0) return;
    pack_left({q_.at(rows.begin)}, rows.size(), head_size_, q_rows_);
    pack_left({d_out_.at(rows.begin)}, rows.size(), head_size_, d_out_rows_);
    for_each_block(rows, kQueryBlockSize, [&](Range query_block) {
      prefetch_next(query_block, key_block);
      run_query_block(query_block, query_block.begin - rows.begin, keys);
    });
    if (!task_.computes_key_gradients) return;
    add_transposed(d_out_rows_, weights_, rows, keys, d_v_sums_);
    add_transposed(q_rows_, d_scores_, rows, keys, d_k_sums_);
  }

  // Fills the tile's weights and score gradients from `row` on, and adds to the queries' gradients.
  void run_query_block(Range query_block, int64_t row, Range keys) {
    const Range visible_keys = task_.get_visible_keys(query_block, keys);
    const int64_t index = query_block.begin - task_.queries.begin;
    const Matrix weights = weights_.at(row), d_scores = d_scores_.at(row);
    run_block_gemm(d_out_rows_.at(row), v_panels_,
                   {query_block.size(), visible_keys.size(), head_size_}, {}, d_weights_);
    softmax_tile_backward(
        task_.compute_scores(query_block, visible_keys, q_rows_.at(row), k_panels_, scores_),
        row_statistics_ + index, d_weights_, weights, d_scores, d_bias_.at(query_block.begin));
    const int64_t masked_count = keys.size() - visible_keys.size();
    set_zero(weights.at(0, visible_keys.size()), query_block.size(), masked_count);
    set_zero(d_scores.at(0, visible_keys.size()), query_block.size(),
             masked_count + keys.size() % 2);
    if (!task_.computes_query_gradients) return;
    const Matrix sums = d_q_sums_.at(index);
    run_block_gemm(d_scores, k_transposed_, {query_block.size(), head_size_, visible_keys.size()},
                   sums, sums);
  }

  // Each query block prefetches kQueryBlockSize rows of the next query tile, of the next key block,
  // and of the current key block's gradients.
  void prefetch_next(Range query_block, Range key_block) {
    const Range next_queries =
        task_.queries.get_subrange(query_block.begin + kQueryTileSize, kQueryBlockSize);
    task_.prefetch_rows(q_, next_queries);
    task_.prefetch_rows(d_out_, next_queries);
    const Range keys = key_block.get_subrange(
        key_block.begin + kQueryBlockSize * query_block_index_++, kQueryBlockSize);
    const Range next_keys = task_.keys.get_subrange(keys.begin + kKeyBlockSize, keys.size());
    task_.prefetch_rows(k_, next_keys);
    task_.prefetch_rows(v_, next_keys);
    if (!task_.computes_key_gradients) return;
    task_.prefetch_rows(task_.get_key_matrix(d_.k), keys);
    task_.prefetch_rows(task_.get_key_matrix(d_.v), keys);
  }

  // sums[head_size, keys] += by_query[rows, head_size]' tile[rows, keys]
  void add_transposed(const Matrix& by_query, const Matrix& tile, Range rows, Range keys,
                      const Matrix& sums) {
    pack_left({by_query, true}, head_size_, rows.size(), left_);
    pack_right({tile, true}, keys.size(), rows.size(), right_);
    run_block_gemm(left_, right_, {head_size_, keys.size(), rows.size()}, sums, sums);
  }

  void store_transposed(const Matrix& sums, Range key_block, Heads to) {
    pack_left({sums, true}, key_block.size(), head_size_, transposed_);
    convert(transposed_, task_.get_key_matrix(to).at(key_block.begin), key_block.size(),
            head_size_);
  }

  Matrix allocate_floats(int64_t rows, int64_t columns) {
    return scratch_.allocate_matrix(Type::kFloat32, rows, columns);
  }
  Matrix allocate_matrix(int64_t rows, int64_t columns) {
    return scratch_.allocate_matrix(op_.type, rows, columns);
  }
  Panels allocate_panels(int64_t n, int64_t k) { return {scratch_, op_.type, n, k}; }

  const AttentionTask& task_;
  const Gradients& d_;
  const Attention& op_ = *task_.op;
  const int64_t head_size_ = op_.head_size;
  const int64_t max_keys_ = std::min(kKeyBlockSize, task_.keys.size());
  const int64_t max_rows_ = std::min(kQueryTileSize, task_.queries.size());
  const Matrix q_ = task_.get_query_matrix(op_.q), d_out_ = task_.get_query_matrix(d_.out);
  const Matrix k_ = task_.get_key_matrix(op_.k), v_ = task_.get_key_matrix(op_.v);
  Scratch scratch_;

  // For one query block.
  const Matrix scores_ = allocate_floats(kQueryBlockSize, max_keys_),
               d_weights_ = allocate_floats(kQueryBlockSize, max_keys_);

  // For one tile.
  const Matrix q_rows_ = allocate_matrix(max_rows_, head_size_),
               d_out_rows_ = allocate_matrix(max_rows_, head_size_);
  const Matrix weights_ = allocate_matrix(max_rows_, max_keys_),
               d_scores_ = allocate_matrix(max_rows_, max_keys_ + 1);
  const Matrix left_ = allocate_matrix(head_size_, max_rows_);
  const Panels right_ = allocate_panels(max_keys_, max_rows_);

  // For one block of keys.
  const Panels k_panels_ = allocate_panels(max_keys_, head_size_),
               v_panels_ = allocate_panels(max_keys_, head_size_);
  const Panels k_transposed_ = allocate_panels(head_size_, max_keys_);
  const Matrix d_k_sums_ = allocate_floats(head_size_, max_keys_),
               d_v_sums_ = allocate_floats(head_size_, max_keys_);
  const Matrix transposed_ = allocate_floats(max_keys_, head_size_);
  Matrix d_bias_;
  int64_t query_block_index_ = 0;

  // For all the task's queries.
  RowStatistics* row_statistics_ = scratch_.allocate<RowStatistics>(task_.queries.size());
  const Matrix d_q_sums_ =
      allocate_floats(task_.computes_query_gradients ? task_.queries.size() : 0, head_size_);
};

// No two tasks write to the same gradient. So a head can be split across threads only by computing
// its scores twice, once per key block and once per query block, which takes 50% longer.
void split_head_task(AttentionTask head_task, int64_t thread_work, AttentionTasks& tasks) {
  if (2 * head_task.count_scores() <= 3 * thread_work) return tasks.push_back(head_task);
  for_each_block(head_task.keys, kKeyBlockSize, [&](Range keys) {
    tasks.push_back(
        {head_task.op, head_task.segment, head_task.head, head_task.queries, keys, false, true});
  });
  for_each_block(head_task.queries, 2 * kQueryTileSize, [&](Range queries) {
    const Range keys = head_task.get_visible_keys(queries, head_task.keys);
    tasks.push_back({head_task.op, head_task.segment, head_task.head, queries, keys, true, false});
  });
}

}  // namespace

void CpuBackend::attention_backward(const Attention& op, Heads d_out, Heads d_q, Heads d_k,
                                    Heads d_v) {
  const Gradients gradients{d_out, d_q, d_k, d_v, BiasGradientSums(op)};
  run_attention(op, split_head_task,
                [&](const AttentionTask& task) { BackwardTask(task, gradients).run(); });
  gradients.bias.add_to_gradient();
}

}  // namespace tandem::kernels::cpu
