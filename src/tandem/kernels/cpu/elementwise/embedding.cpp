#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/elementwise/embedding.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

void gather_rows(const Embedding& op, const void* token_embedding, const float* position_embedding,
                 float* out, Range tokens) {
  dispatch_type(op.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      const T* token = static_cast<const T*>(token_embedding) + op.ids[t] * op.width;
      const float* position =
          position_embedding != nullptr ? position_embedding + op.positions[t] * op.width : nullptr;
      const auto dropout = RowDropout::from_token(op.dropout, t);
      for_each_vector(op.width, [&](auto slice) HWY_ATTR {
        slice.store(dropout(slice.add_optional(slice.load(token), position), slice.index),
                    out + t * op.width);
      });
    }
  });
}

// Each row of `d_embedding` belongs to one partition, which accumulates it in token order.
void scatter_rows(const Embedding& op, const float* d_out, const int32_t* row_indices,
                  float* d_embedding, int64_t partition, int64_t partition_count) {
  for (int64_t t = 0; t < op.token_count; ++t) {
    if (row_indices[t] % partition_count != partition) continue;
    const auto dropout = RowDropout::from_token(op.dropout, t);
    for_each_vector(op.width, [&](auto slice) HWY_ATTR {
      slice.add_to(dropout(slice.load(d_out + t * op.width), slice.index),
                   d_embedding + row_indices[t] * op.width);
    });
  }
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(gather_rows);
HWY_EXPORT(scatter_rows);

void CpuBackend::embedding(const Embedding& op, const void* token_embedding,
                           const float* position_embedding, float* out) {
  parallel_rows(op.token_count, op.width, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(gather_rows)(op, token_embedding, position_embedding, out, tokens);
  });
}

void CpuBackend::embedding_backward(const Embedding& op, const float* d_out,
                                    float* d_token_embedding, float* d_position_embedding) {
  const int64_t partition_count = get_thread_count();
  parallel_for(partition_count, [&](int64_t partition) {
    if (d_token_embedding != nullptr) {
      HWY_DYNAMIC_DISPATCH(scatter_rows)(op, d_out, op.ids, d_token_embedding, partition,
                                         partition_count);
    }
    if (d_position_embedding == nullptr) return;
    HWY_DYNAMIC_DISPATCH(scatter_rows)(op, d_out, op.positions, d_position_embedding, partition,
                                       partition_count);
  });
}

}  // namespace tandem::kernels::cpu
#endif
