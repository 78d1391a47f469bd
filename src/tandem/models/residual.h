// The state that is passed between layers.
#pragma once

#include <functional>
#include <map>
#include <utility>

#include "tandem/ops/ops.h"

namespace tandem::models {

using at::Tensor;
using ops::SublayerOutput;

// Keys and values of earlier tokens, for generation. Each attention layer adds its own entry.
struct KvCache {
  int64_t slot_count;
  std::map<std::pair<const void*, uint32_t>, Tensor> layers;  // by layer and reuse_index
};

// The per-forward state that a layer needs besides its input. The objects that it refers to must
// outlive the backward pass.
struct Context {
  const ops::VarlenLayout& layout;
  KvCache* cache = nullptr;
  bool recompute = false;

  // A model sets these for its layers.
  ops::Rope rope;
  ops::RelativeBias bias;
  const ops::VarlenLayout* cross_attention_layout = nullptr;
  Tensor output_token_indices;  // if defined, the only tokens needed after attention
  uint32_t reuse_index = 0;     // distinguishes the uses of a shared layer

  // Returns `dropout` with independent masks for this use of the layer.
  ops::Dropout reseed_dropout(ops::Dropout dropout) const {
    dropout.salt += reuse_index * kStreamIncrement;
    return dropout;
  }
};

// Computes dropout(value + bias) immediately.
Tensor apply_bias_dropout(const SublayerOutput& sublayer_output, const Context& context);

// The sum of two sublayer outputs. `first` must have no bias.
SublayerOutput add_parallel_branches(const SublayerOutput& first, const SublayerOutput& second,
                                     const Context& context);

// The residual stream. The addition of a sublayer output is deferred, and fused with the next norm.
class Residual {
 public:
  using Block = std::function<void(Residual&, const Context&)>;

  explicit Residual(Tensor sum, Tensor auxiliary_input = {})
      : auxiliary_input(std::move(auxiliary_input)), sum_(std::move(sum)) {}

  // May be called at most once between two norms.
  void operator+=(SublayerOutput sublayer_output);
  Tensor norm(const ops::NormSpec& spec, const Context& context);
  // Keeps only the tokens at `indices`.
  void select_tokens(const Tensor& indices);

  // Runs `block`, with activation checkpointing if `context.recompute` is set.
  void pass_through(const Block& block, const Context& context);

  // Runs each block in order. Only the last one receives `context.output_token_indices`.
  template <typename Blocks>
  void pass_through_all(const Blocks& blocks, Context context) {
    const Tensor output_token_indices = std::exchange(context.output_token_indices, {});
    for (const auto& block : blocks) {
      if (&block == &blocks.back()) context.output_token_indices = output_token_indices;
      pass_through(std::cref(block), context);
    }
  }

  // Any other activation that a block reads: an encoder's output, or that of the last post-norm.
  Tensor auxiliary_input;

 private:
  std::array<Tensor*, 3> get_tensors() { return {&sum_, &pending_output_.value, &auxiliary_input}; }

  Tensor sum_;
  SublayerOutput pending_output_;
};

}  // namespace tandem::models
