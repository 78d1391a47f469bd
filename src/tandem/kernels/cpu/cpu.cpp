#include "tandem/kernels/cpu/cpu.h"

#include <hwy/nanobenchmark.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/elementwise/rows.h"
#include "tandem/kernels/cpu/gemm/gemm.h"
#include "tandem/kernels/cpu/scratch.h"
#include "tandem/kernels/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/cpu.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

int64_t get_target() { return HWY_TARGET; }
bool has_native_bfloat16() { return HWY_NATIVE_DOT_BF16 != 0; }

// Multiplies and adds within registers, for a millisecond or so. Returns the number of operations.
HWY_FLATTEN int64_t run_fma_loop(Type type) {
  constexpr int64_t kAccumulatorCount = HWY_REGISTERS * 3 / 4, kIterationCount = 200'000;
  const Words operand = hn::Set(kWords, hwy::Unpredictable1());
  Floats sums[kAccumulatorCount];
  for (int64_t i = 0; i < kAccumulatorCount; ++i) sums[i] = splat(i);
  dispatch_type(type, [&]<class T>(T) HWY_ATTR {
    for (int64_t iteration = 0; iteration < kIterationCount; ++iteration) {
      HWY_UNROLL(24)
      for (Floats& sum : sums) sum = multiply_add<T>(operand, operand, sum);
    }
  });
  for (const Floats& sum : sums) hwy::PreventElision(hn::ReduceSum(kFloats, sum));
  return 2 * kIterationCount * kAccumulatorCount * kLanes * 4 / get_element_size(type);
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(run_fma_loop);
HWY_EXPORT(get_target);
HWY_EXPORT(has_native_bfloat16);

namespace {

double run_vector_benchmark(Type type) {
  std::atomic<int64_t> operation_count = 0;
  parallel_for(get_thread_count(),
               [&](int64_t) { operation_count += HWY_DYNAMIC_DISPATCH(run_fma_loop)(type); });
  return operation_count;
}

double run_matrix_benchmark(Type type) {
  const GemmShape shape{512 * get_thread_count(), 512, 1024};
  Scratch scratch;
  const Matrix operand = scratch.allocate_matrix(type, shape.m, shape.k);
  parallel_rows(shape.m, shape.k,
                [&](Range rows) { set_zero(operand.at(rows.begin), rows.size(), shape.k); });
  run_gemm_onednn({{operand}, {operand}, shape, scratch.allocate_matrix(type, shape.m, shape.n)});
  return 2.0 * shape.m * shape.n * shape.k;
}

}  // namespace

Backend& get_backend() {
  static CpuBackend instance;
  return instance;
}

bool has_bfloat16() { return HWY_DYNAMIC_DISPATCH(has_native_bfloat16)(); }

// Highway's targets with bfloat16 all have VNNI.
bool has_fast_int8() { return has_bfloat16() && !has_matrix_unit(Type::kBFloat16); }

// Better targets have lower bits.
void disable_avx512() { hwy::DisableTargets(HWY_AVX2 - 1); }

std::string get_instruction_set() {
  const std::string name = hwy::TargetName(HWY_DYNAMIC_DISPATCH(get_target)());
  return has_matrix_unit(Type::kBFloat16) ? name + " with AMX" : name;
}

double measure_peak_flops(Type type) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::milliseconds(40);
  double best = 0;
  // The first runs also start threads and generate code.
  for (int run = 0; run < 3 || Clock::now() < end; ++run) {
    const auto start = Clock::now();
    const double operation_count =
        has_matrix_unit(type) ? run_matrix_benchmark(type) : run_vector_benchmark(type);
    best = std::max(best,
                    operation_count / std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace tandem::kernels::cpu
#endif
