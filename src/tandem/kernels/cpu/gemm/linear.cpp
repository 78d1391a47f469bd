#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/elementwise/rows.h"
#include "tandem/kernels/cpu/gemm/gemm.h"
#include "tandem/kernels/cpu/scratch.h"
#include "tandem/kernels/cpu/threads.h"

namespace tandem::kernels::cpu {
namespace {

// Up to this token count, packing the weight costs more than it saves.
constexpr int64_t kMaxUnpackedTokenCount = 24;

void run_gemm(const Gemm& gemm) {
  const auto [m, n, k] = gemm.shape;
  if (m == 0 || n == 0 || k == 0) return;
  has_matrix_unit(gemm.a.matrix.type) ? run_gemm_onednn(gemm) : run_gemm_tiled(gemm);
}

std::optional<Rounding> get_int8_rounding(const Linear& op, Rounding rounding) {
  return op.int8 ? std::optional(rounding) : std::nullopt;
}

}  // namespace

void CpuBackend::linear(const Linear& op, const void* x, const void* weight, const void* bias,
                        void* y) {
  Scratch scratch;
  const Matrix fp32_bias =
      bias != nullptr ? scratch.allocate_matrix(Type::kFloat32, 1, op.out_features) : Matrix();
  if (bias != nullptr) convert({op.type, bias, 0}, fp32_bias, 1, op.out_features);
  const Matrix a(op.type, x, op.in_features), b(op.type, weight, op.in_features),
      out(op.fp32_output ? Type::kFloat32 : op.type, y, op.out_features);
  if (op.token_count > kMaxUnpackedTokenCount) {
    return run_gemm({.a = {a},
                     .b = {b},
                     .shape = {op.token_count, op.out_features, op.in_features},
                     .out = out,
                     .bias = fp32_bias.row<float>(0),
                     .int8_rounding = get_int8_rounding(op, Rounding::kNearest)});
  }
  parallel_rows(op.out_features, op.in_features, [&](Range range) {
    dot_rows(a, b.at(range.begin), {op.token_count, range.size(), op.in_features},
             fp32_bias.at(0, range.begin).row<float>(0), out.at(0, range.begin));
  });
}

void CpuBackend::linear_input_gradient(const Linear& op, const void* d_y, const void* weight,
                                       void* d_x) {
  run_gemm({.a = {{op.type, d_y, op.out_features}},
            .b = {.matrix = {op.type, weight, op.in_features}, .transposed = true},
            .shape = {op.token_count, op.in_features, op.out_features},
            .out = {op.type, d_x, op.in_features},
            .int8_rounding = get_int8_rounding(op, Rounding::kStochastic)});
}

void CpuBackend::linear_weight_gradient(const Linear& op, const void* d_y, const void* x,
                                        float* d_weight, float* d_bias) {
  const Matrix gradient(op.type, d_y, op.out_features);
  run_gemm({.a = {.matrix = gradient, .transposed = true},
            .b = {.matrix = {op.type, x, op.in_features}, .transposed = true},
            .shape = {op.out_features, op.in_features, op.token_count},
            .out = {Type::kFloat32, d_weight, op.in_features},
            .accumulate = true,
            .int8_rounding = get_int8_rounding(op, Rounding::kStochastic)});
  if (d_bias == nullptr) return;
  parallel_sum_rows(op.token_count, op.out_features, {d_bias}, [&](Range tokens, float* sums) {
    add_rows(gradient.at(tokens.begin), tokens.size(), op.out_features, sums);
  });
}

}  // namespace tandem::kernels::cpu
