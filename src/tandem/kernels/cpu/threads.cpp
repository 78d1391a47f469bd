#include "tandem/kernels/cpu/threads.h"

#include <omp.h>

#include <algorithm>
#include <exception>

#ifdef __SSE2__
#include <pmmintrin.h>
#endif

#include "tandem/kernels/cpu/scratch.h"

namespace tandem::kernels::cpu {
namespace {

constexpr int64_t kValuesPerTask = 16384;

// On many x86 CPUs an operation on a denormal number takes a hundred cycles.
class FlushDenormals {
#ifdef __SSE2__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

int64_t compute_rows_per_task(int64_t row_count, int64_t width, int64_t max_tasks) {
  return std::max(ceil_div(kValuesPerTask, std::max<int64_t>(width, 1)),
                  ceil_div(row_count, max_tasks));
}

}  // namespace

int64_t get_thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t task_count, const std::function<void(int64_t)>& run) {
  std::exception_ptr exception;
#pragma omp parallel if (task_count > 1)
  {
    [[maybe_unused]] const FlushDenormals mode;
#pragma omp for schedule(monotonic : dynamic) nowait
    for (int64_t task = 0; task < task_count; ++task) {
      try {
        run(task);
      } catch (...) {
#pragma omp critical
        exception = std::current_exception();
      }
    }
  }
  if (exception) std::rethrow_exception(exception);
}

void parallel_blocks(int64_t size, int64_t step, const std::function<void(Range)>& run) {
  parallel_for(ceil_div(size, step),
               [&](int64_t task) { run(Range{0, size}.get_subrange(task * step, step)); });
}

void parallel_rows(int64_t row_count, int64_t width, const std::function<void(Range)>& run) {
  parallel_blocks(row_count, compute_rows_per_task(row_count, width, 16 * get_thread_count()), run);
}

void parallel_sum_rows(int64_t row_count, int64_t width, std::initializer_list<float*> totals,
                       const std::function<void(Range, float*)>& run) {
  constexpr int64_t kMaxTasks = 64;
  const int64_t step = compute_rows_per_task(row_count, width, kMaxTasks);
  const int64_t task_count = ceil_div(row_count, step);
  const int64_t stride = round_up(std::ssize(totals) * width, kCacheLineBytes / sizeof(float));
  Scratch scratch;
  auto* sums = scratch.allocate<float>(task_count * stride);
  parallel_blocks(row_count, step, [&](Range range) {
    float* task_sums = sums + range.begin / step * stride;
    std::fill_n(task_sums, stride, 0.0F);
    run(range, task_sums);
  });
  parallel_blocks(width, compute_rows_per_task(width, task_count, kMaxTasks), [&](Range columns) {
    const float* partial_sums = sums;
    for (float* total : totals) {
      for (int64_t task = 0; total != nullptr && task < task_count; ++task) {
        for (int64_t i = columns.begin; i < columns.end; ++i)
          total[i] += partial_sums[task * stride + i];
      }
      partial_sums += width;
    }
  });
}

}  // namespace tandem::kernels::cpu
