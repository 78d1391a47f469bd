#pragma once

#include "tandem/kernels/backend.h"

namespace tandem::kernels::cpu {

// Each group of methods is defined in the file that is named after it.
class CpuBackend final : public Backend {
 public:
  std::string_view name() const override { return "cpu"; }
  bool supports(const Op& op) const override {
    const auto* linear = std::get_if<Linear>(&op);
    const auto* rope = std::get_if<Rope>(&op);
    return std::visit([](const auto& any) { return any.type != Type::kFloat16; }, op) &&
           (linear == nullptr || linear->is_plain()) &&
           (rope == nullptr || rope->normalized_head_count == 0);
  }

  void linear(const Linear& op, const void* x, const void* weight, const void* bias,
              void* y) override;
  void linear_input_gradient(const Linear& op, const void* d_y, const void* weight,
                             void* d_x) override;
  void linear_weight_gradient(const Linear& op, const void* d_y, const void* x, float* d_weight,
                              float* d_bias) override;

  void embedding(const Embedding& op, const void* token_embedding, const float* position_embedding,
                 float* out) override;
  void embedding_backward(const Embedding& op, const float* d_out, float* d_token_embedding,
                          float* d_position_embedding) override;

  void norm(const Norm& op, const NormForward& arrays) override;
  void norm_backward(const Norm& op, const NormBackward& arrays) override;

  void apply_rope(const Rope& op, const void* x, void* out) override;
  void apply_rope_backward(const Rope& op, const void* d_out, const void* x, void* d_x,
                           float* d_norm_weight) override;

  int64_t get_attention_saved_size(const Attention& op) const override;
  void attention(const Attention& op) override;
  void attention_backward(const Attention& op, Heads d_out, Heads d_q, Heads d_k,
                          Heads d_v) override;
  bool sums_grouped_gradients() const override { return false; }

  void activation(const Activation& op, void* out) override;
  void activation_backward(const Activation& op, const void* d_out, void* d_x,
                           float* d_bias) override;

  void cross_entropy(const CrossEntropy& op) override;

  void sum_squares(const float* values, int64_t size, double* sum) override;
  void adamw(const AdamW& op) override;

  void compute_adam_update(const Weights& weights, Moment first, Moment second,
                           const AdamUpdate& op, SquaredNorms* sums) override;
  void compute_factored_update(const Weights& weights, float* row_moment, float* column_moment,
                               const FactoredUpdate& op, SquaredNorms* sums) override;
  void compute_momentum_update(const Weights& weights, Moment first, const MomentumUpdate& op,
                               SquaredNorms* sums) override;
  void apply_update(const Weights& weights, DeviceScalar decay_factor,
                    DeviceScalar step_size) override;
};

}  // namespace tandem::kernels::cpu
