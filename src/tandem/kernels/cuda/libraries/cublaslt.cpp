#include "tandem/kernels/cuda/libraries/cublaslt.h"

#include <cublasLt.h>

#include <format>
#include <map>
#include <stdexcept>

#include "tandem/kernels/cuda/libraries/runtime.h"

namespace tandem::kernels::cuda::cublaslt {
namespace {

void check(cublasStatus_t status, const char* action = "making a descriptor") {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(
      std::format("cuBLASLt: {}: {}", action, cublasLtGetStatusString(status)));
}

cudaDataType to_cuda_type(Type type) {
  if (type == Type::kBFloat16) return CUDA_R_16BF;
  return type == Type::kFloat16 ? CUDA_R_16F : CUDA_R_32F;
}

struct Library {
  // What cuBLAS's documentation recommends for Hopper and later.
  static constexpr size_t kWorkspaceBytes = 32 << 20;

  Library() {
    check(cublasLtCreate(&handle), "creating a handle");
    check_status(cudaMalloc(&workspace, kWorkspaceBytes), "allocating a workspace");
  }

  cublasLtHandle_t handle = nullptr;
  void* workspace = nullptr;
};

const Library& get_library() {
  static const Library instance;
  return instance;
}

// A GEMM's descriptors and its chosen algorithm.
class Plan {
 public:
  explicit Plan(const Gemm& gemm) : beta_(gemm.accumulate ? 1 : 0) {
    check(cublasLtMatmulDescInit(
        &operation_, gemm.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set_attribute(CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    set_attribute(CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set_attribute(CUBLASLT_MATMUL_DESC_EPILOGUE,
                  gemm.has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
    set_layout(a_, gemm.type, gemm.m, gemm.k, gemm.lda, gemm.transpose_a);
    set_layout(b_, gemm.type, gemm.k, gemm.n, gemm.ldb, gemm.transpose_b);
    set_layout(c_, gemm.output_type, gemm.m, gemm.n, gemm.ldc, /*transposed=*/false);

    cublasLtMatmulPreferenceOpaque_t preference;
    check(cublasLtMatmulPreferenceInit(&preference));
    const auto set_preference = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof value));
    };
    set_preference(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{Library::kWorkspaceBytes});
    for (const auto name :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      set_preference(name, gemm.alignment);
    }
    // The partial sums of a split-K algorithm stay in float32.
    set_preference(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                   uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    int count = 0;
    check(cublasLtMatmulAlgoGetHeuristic(get_library().handle, &operation_, &a_, &b_, &c_, &c_,
                                         &preference, 1, &choice_, &count),
          "choosing an algorithm");
    if (count == 0) check(CUBLAS_STATUS_NOT_SUPPORTED, "choosing an algorithm");
  }

  void run(float alpha, const void* a, const void* b, const void* bias, void* c,
           cudaStream_t stream) {
    if (bias != nullptr) set_attribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    const Library& library = get_library();
    check(cublasLtMatmul(library.handle, &operation_, &alpha, a, &a_, b, &b_, &beta_, c, &c_, c,
                         &c_, &choice_.algo, library.workspace, Library::kWorkspaceBytes, stream),
          "running a GEMM");
  }

 private:
  template <typename T>
  void set_attribute(cublasLtMatmulDescAttributes_t name, T value) {
    check(cublasLtMatmulDescSetAttribute(&operation_, name, static_cast<const void*>(&value),
                                         sizeof value));
  }

  static void set_layout(cublasLtMatrixLayoutOpaque_t& layout, Type type, int64_t rows,
                         int64_t columns, int64_t leading_dimension, bool transposed) {
    if (transposed) std::swap(rows, columns);
    check(cublasLtMatrixLayoutInit(&layout, to_cuda_type(type), rows, columns, leading_dimension));
  }

  float beta_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t a_{}, b_{}, c_{};
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace

void run_gemm(const Gemm& gemm, float alpha, const void* a, const void* b, const void* bias,
              void* c, void* stream) {
  constexpr size_t kMaxPlanCount = 4096;
  static std::map<Gemm, Plan> plans;
  if (plans.size() >= kMaxPlanCount) plans.clear();
  plans.try_emplace(gemm, gemm)
      .first->second.run(alpha, a, b, bias, c, static_cast<cudaStream_t>(stream));
}

}  // namespace tandem::kernels::cuda::cublaslt
