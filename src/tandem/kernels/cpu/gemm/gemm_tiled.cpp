#include <unistd.h>

#include <algorithm>
#include <limits>

#include "tandem/kernels/cpu/gemm/gemm.h"
#include "tandem/kernels/cpu/gemm/tile.h"

namespace tandem::kernels::cpu {
namespace {

// Sums are rounded once per block of K, so this size is the same on every machine.
constexpr int64_t kBlockWords = 384;

// The left operand is packed this many rows at a time, while the next rows are prefetched.
constexpr int64_t kBlockRows = 384;

// These bound a thread's scratch: a packed left block, and float32 sums for a bfloat16 result.
constexpr int64_t kMaxTaskRows = 2052;
constexpr int64_t kMaxTaskSums = 1 << 20;

// The smallest block size, rounded up to `multiple`, that covers `size` in as few blocks as `limit`
// allows.
int64_t compute_block_size(int64_t size, int64_t limit, int64_t multiple) {
  return round_up(compute_balanced_chunk_size(size, limit), multiple);
}

// A packed right block stays in the L2 cache while the left operand is streamed.
int64_t get_block_column_count(int64_t word_count) {
  static const int64_t cache_bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10);
  return std::max<int64_t>(cache_bytes * 3 / 8 / (4 * word_count * kTileColumns), 1) * kTileColumns;
}

struct Plan {
  int64_t block_k;
  bool packs_left;
  bool uses_scratch_sums;  // float32 partial sums persist between blocks of K
  int64_t task_rows, task_columns;
};

// Each task packs its own operands and waits for no other task. Larger tasks pack less, and smaller
// ones balance better: this selects the task grid with the lowest cost on the busiest thread.
Plan make_plan(const Gemm& gemm) {
  const auto [m, n, k] = gemm.shape;
  const Type type = gemm.a.matrix.type;
  const int64_t per_word = 4 / get_element_size(type);
  Plan plan{.block_k = compute_block_size(k, kBlockWords * per_word, 16 * per_word),
            .packs_left = gemm.a.transposed || k % per_word != 0};
  plan.uses_scratch_sums = plan.block_k < k && gemm.out.type != Type::kFloat32;

  // The cost of loading K values of an operand, relative to computing one output element.
  constexpr int64_t kPackCost = 24, kReadCost = 4;
  const int64_t thread_count = get_thread_count();
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  const int64_t min_row_task_count = ceil_div(m, kMaxTaskRows);
  for (int64_t row_task_count = min_row_task_count;
       row_task_count < min_row_task_count + thread_count; ++row_task_count) {
    const int64_t height = round_up(ceil_div(m, row_task_count), kTileRows);
    const int64_t min_column_task_count =
        plan.uses_scratch_sums ? ceil_div(height * n, kMaxTaskSums) : 1;
    const int64_t min_wave_count = ceil_div(row_task_count * min_column_task_count, thread_count);
    for (const int64_t target_wave_count : {min_wave_count, min_wave_count + 1}) {
      const int64_t width =
          round_up(ceil_div(n, target_wave_count * thread_count / row_task_count), kTileColumns);
      const int64_t wave_count = ceil_div(ceil_div(m, height) * ceil_div(n, width), thread_count);
      const int64_t cost =
          wave_count * (height * width + width * kPackCost +
                        height * (plan.packs_left || gemm.int8_rounding ? kPackCost : kReadCost));
      if (cost >= best_cost) continue;
      best_cost = cost;
      plan.task_rows = height;
      plan.task_columns = width;
    }
  }
  return plan;
}

void run_task(const Gemm& gemm, const Plan& plan, int64_t first_row, int64_t first_column) {
  const GemmOperand a = gemm.a.at(first_row, 0), b = gemm.b.at(first_column, 0);
  const GemmShape task{std::min(plan.task_rows, gemm.shape.m - first_row),
                       std::min(plan.task_columns, gemm.shape.n - first_column), gemm.shape.k};
  const Type type = a.matrix.type;
  const GemmShape block_size{
      compute_block_size(task.m, kBlockRows, kTileRows),
      compute_block_size(task.n, get_block_column_count(count_words(type, plan.block_k)),
                         kTileColumns),
      plan.block_k};
  const auto get_block_shape = [&](int64_t row, int64_t column, int64_t k) {
    return GemmShape{std::min(block_size.m, task.m - row), std::min(block_size.n, task.n - column),
                     std::min(block_size.k, task.k - k)};
  };
  // Returns a prefetcher for the data that the next block packs.
  const auto make_prefetcher = [&](int64_t row, int64_t column, int64_t k) -> Prefetcher {
    if (row + block_size.m < task.m) {
      if ((!plan.packs_left && !gemm.int8_rounding) || column > 0) return {};
      const GemmShape next = get_block_shape(row + block_size.m, column, k);
      return {a.at(row + block_size.m, k), next.m, next.k};
    }
    column += block_size.n;
    if (column >= task.n) {
      column = 0;
      k += block_size.k;
    }
    const GemmShape next = get_block_shape(0, column, k);
    return k < task.k ? Prefetcher(b.at(column, k), next.n, next.k) : Prefetcher();
  };

  Scratch scratch;
  const Panels right(scratch, type, block_size.n, block_size.k);
  const Matrix packed =
      plan.packs_left ? scratch.allocate_matrix(type, task.m, block_size.k) : Matrix();
  std::optional<QuantizedOperands> quantized;
  if (gemm.int8_rounding) quantized.emplace(scratch, GemmShape{task.m, block_size.n, block_size.k});
  const Matrix out = gemm.out.at(first_row, first_column);
  const Matrix sums =
      plan.uses_scratch_sums ? scratch.allocate_matrix(Type::kFloat32, task.m, task.n) : out;
  const Matrix initial_sums =
      gemm.accumulate ? out : Matrix(Type::kFloat32, gemm.bias, 0).at(0, first_column);

  for (int64_t k = 0; k < task.k; k += block_size.k) {
    const Matrix left = plan.packs_left ? packed : a.at(0, k).matrix;
    const Matrix from = k == 0 ? initial_sums : sums;
    const Matrix to = k + block_size.k < task.k ? sums : out;
    for (int64_t column = 0; column < task.n; column += block_size.n) {
      for (int64_t row = 0; row < task.m; row += block_size.m) {
        const GemmShape block = get_block_shape(row, column, k);
        if (row == 0) pack_right(b.at(column, k), block.n, block.k, right);
        if (column == 0 && plan.packs_left) {
          pack_left(a.at(row, k), block.m, block.k, packed.at(row));
        }
        if (quantized && row == 0) quantized->quantize_right(right, block);
        if (quantized && column == 0)
          quantized->quantize_left(left, row, block, *gemm.int8_rounding);
        Prefetcher next = make_prefetcher(row, column, k);
        run_block_gemm((quantized ? quantized->left : left).at(row), right, block,
                       from.at(row, column), to.at(row, column), &next,
                       quantized ? quantized->get_scales(row) : Scales());
      }
    }
  }
}

}  // namespace

void run_gemm_tiled(const Gemm& gemm) {
  const Plan plan = make_plan(gemm);
  const int64_t column_task_count = ceil_div(gemm.shape.n, plan.task_columns);
  parallel_for(ceil_div(gemm.shape.m, plan.task_rows) * column_task_count, [&](int64_t task) {
    run_task(gemm, plan, task / column_task_count * plan.task_rows,
             task % column_task_count * plan.task_columns);
  });
}

}  // namespace tandem::kernels::cpu
