#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>

#include "tandem/core/integers.h"
#include "tandem/core/range.h"

namespace tandem::kernels::cpu {

template <class Visit>
void for_each_block(Range range, int64_t size, const Visit& visit) {
  for (int64_t first = range.begin; first < range.end; first += size)
    visit(range.get_subrange(first, size));
}

int64_t get_thread_count();

// Runs each task once, on any free thread, so no result may depend on the assignment. Tasks flush
// denormals to zero; each thread's floating-point mode is restored afterwards.
void parallel_for(int64_t task_count, const std::function<void(int64_t task)>& run);

// One task for each block of `step` indices.
void parallel_blocks(int64_t size, int64_t step, const std::function<void(Range block)>& run);

// Splits `row_count` rows of `width` values into tasks that are large enough to amortize
// scheduling.
void parallel_rows(int64_t row_count, int64_t width, const std::function<void(Range range)>& run);

// Like parallel_rows, for tasks that also sum over their rows. Each adds to a private zeroed
// sums[totals.size(), width]; these are added to the non-null `totals` in an order that depends
// only on the shape.
void parallel_sum_rows(int64_t row_count, int64_t width, std::initializer_list<float*> totals,
                       const std::function<void(Range range, float* sums)>& run);

}  // namespace tandem::kernels::cpu
