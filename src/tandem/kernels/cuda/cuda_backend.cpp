// The back end's registration, and its linear layers.
#include "tandem/kernels/cuda/cuda_backend.h"

#include "tandem/kernels/cuda/libraries/cublaslt.h"

namespace tandem::kernels::cuda {
namespace {

Host current_host;
bool tf32_allowed = false;

void run_gemm(const Linear& op, cublaslt::Gemm gemm, const void* a, const void* b, const void* bias,
              void* c) {
  gemm.type = op.type;
  gemm.has_bias = bias != nullptr;
  gemm.tf32 = tf32_allowed && op.type == Type::kFloat32;
  // A slice of a tensor starts wherever its offset puts it.
  for (const void* array : std::initializer_list<const void*>{a, b, bias, c}) {
    while (reinterpret_cast<uintptr_t>(array) % gemm.alignment != 0) gemm.alignment /= 2;
  }
  cublaslt::run_gemm(gemm, op.scale, a, b, bias, c, current_host.get_stream());
}

}  // namespace

void set_host(const Host& host) { current_host = host; }

const Host& get_host() { return current_host; }

void allow_tf32(bool allowed) { tf32_allowed = allowed; }

Backend& get_backend() {
  static CudaBackend instance;
  return instance;
}

bool CudaBackend::supports(const Op& op) const {
  const auto* rope = std::get_if<Rope>(&op);
  return rope == nullptr || rope->normalized_head_count == 0 ||
         rope->head_size <= kMaxNormalizedHeadSize;
}

void CudaBackend::linear(const Linear& op, const void* x, const void* weight, const void* bias,
                         void* y) {
  run_gemm(op,
           {.output_type = op.fp32_output ? Type::kFloat32 : op.type,
            .m = op.out_features,
            .n = op.token_count,
            .k = op.in_features,
            .lda = op.in_features,
            .ldb = op.get_input_stride(),
            .ldc = op.get_output_stride(),
            .transpose_a = true,
            .accumulate = op.accumulate},
           weight, x, bias, y);
}

void CudaBackend::linear_input_gradient(const Linear& op, const void* d_y, const void* weight,
                                        void* d_x) {
  run_gemm(op,
           {.output_type = op.type,
            .m = op.in_features,
            .n = op.token_count,
            .k = op.out_features,
            .lda = op.in_features,
            .ldb = op.get_output_stride(),
            .ldc = op.get_input_stride(),
            .accumulate = op.accumulate},
           weight, d_y, nullptr, d_x);
}

void CudaBackend::linear_weight_gradient(const Linear& op, const void* d_y, const void* x,
                                         float* d_weight, float* d_bias) {
  run_gemm(op,
           {.output_type = Type::kFloat32,
            .m = op.in_features,
            .n = op.out_features,
            .k = op.token_count,
            .lda = op.get_input_stride(),
            .ldb = op.get_output_stride(),
            .ldc = op.in_features,
            .transpose_b = true,
            .accumulate = true},
           x, d_y, nullptr, d_weight);
  if (d_bias != nullptr) add_column_sums(op.type, op.token_count, op.out_features, d_y, d_bias);
}

}  // namespace tandem::kernels::cuda
