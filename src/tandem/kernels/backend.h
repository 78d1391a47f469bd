// The interface of a device's fused kernels, on raw pointers to device memory. The reference
// implementation of each is the matching function in ops/reference.h.
//
// Arrays are dense and row-major unless a stride is specified. A `void*` array has the op's `type`;
// arithmetic is in float32. Parameter gradients (`d_weight`, `d_bias`, ...) are accumulated. A
// pointer marked optional may be null.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <variant>

#include "tandem/core/integers.h"
#include "tandem/core/random.h"
#include "tandem/kernels/update.h"

namespace tandem::kernels {

// Element `i` of token `t` is kept, and multiplied by `scale`, if stream_bits(s, i) >= threshold,
// where s = get_token_stream(t). Attention keeps the weight of a segment's key `j` for query token
// `t` in head `h` if stream_bits(stream_bits(s, h), j) >= threshold.
struct Dropout {
  const uint32_t* token_keys = nullptr;  // [tokens]; null for no dropout
  uint32_t salt = 0;                     // distinguishes a model's dropout layers
  uint32_t threshold = 0;
  float scale = 1;
  uint32_t index_offset = 0;  // added to `i` or `h`

  TANDEM_HOST_DEVICE uint32_t get_token_stream(int64_t token) const {
    return compute_stream_bits(token_keys[token], salt) + index_offset * kStreamIncrement;
  }
  double get_rate() const { return threshold * 0x1p-32; }
};

// One of the three GEMMs of a linear layer with weight [out_features, in_features].
struct Linear {
  Type type;
  int64_t token_count, in_features, out_features;
  bool fp32_output = false;  // the forward GEMM has no bias, and a float32 output
  bool int8 = false;         // bfloat16 operands may be quantized to int8

  // For LoRA and for layers that share an input. Not supported with a bias gradient.
  int64_t input_stride = 0;   // of x and d_x; 0 for `in_features`
  int64_t output_stride = 0;  // of y and d_y; 0 for `out_features`
  bool accumulate = false;    // accumulates into y or d_x
  float scale = 1;            // multiplies the GEMM

  int64_t get_input_stride() const { return input_stride != 0 ? input_stride : in_features; }
  int64_t get_output_stride() const { return output_stride != 0 ? output_stride : out_features; }
  bool is_plain() const {
    return get_input_stride() == in_features && get_output_stride() == out_features &&
           !accumulate && scale == 1;
  }
};

// out = dropout(token_embedding[ids] + position_embedding[positions])
struct Embedding {
  Type type;  // of the token embedding
  int64_t token_count, width;
  const int32_t* ids;
  const int32_t* positions;
  Dropout dropout;
};

// sum = residual + dropout(sublayer_output + sublayer_bias), or `residual` if `sublayer_output` is
// null.
// out = (sum - mean) * rstd * weight + bias. Without `subtract_mean` the mean is 0: RMSNorm.
struct Norm {
  Type type;
  int64_t token_count, width;
  bool subtract_mean;
  float eps;
  const float* weight;
  Dropout dropout;
  bool use_l2_norm = false;  // rstd = 1 / (|sum - mean| + eps)
  bool fp32_output = false;  // also writes `out` in float32 to `fp32_out`
};
struct NormForward {
  const float* residual;
  const void* sublayer_output;  // optional
  const float* sublayer_bias;   // optional
  const float* bias;            // optional
  float* sum;                   // written only if `sublayer_output` is set
  void* out;
  float* mean;  // [tokens]
  float* rstd;  // [tokens]
  float* fp32_out = nullptr;
};
struct NormBackward {
  const void* d_out;
  const float* d_sum;  // optional: the gradient from later uses of `sum`
  const float* sum;
  const float* mean;
  const float* rstd;
  float* d_residual;        // may be `d_sum`
  void* d_sublayer_output;  // optional
  float* d_weight;
  float* d_bias;                      // optional
  float* d_sublayer_bias;             // optional
  const float* d_fp32_out = nullptr;  // optional
};

// RoPE: rotates pairs of channels in the first `rotated_head_count` heads of each token, and copies
// the rest of its `width`. Of a head's first `rotary_dim` channels, adjacent ones form pairs, or
// with `is_neox_style`, channels i and i + rotary_dim / 2. Channel i becomes x[i] * cos[i] + x[its
// partner] * sin[i].
struct Rope {
  Type type;
  int64_t token_count, width, rotated_head_count, head_size, rotary_dim;
  bool is_neox_style;
  const float* cos_sin;  // [tokens, 2, rotary_dim]

  // RMSNorm is applied to each of the first `normalized_head_count` heads before the rotation.
  int64_t normalized_head_count = 0;
  const float* norm_weight = nullptr;  // [head_size]
  float eps = 0;
};

// A range of queries and the range of keys that they attend to, as token indices. A causal mask
// aligns the last query with the last key, so earlier keys may come from a KV cache.
struct Segment {
  int64_t query_begin, query_length, key_begin, key_length;
  int64_t prefix_length = 0;  // for LocalMask2d: the number of keys before the grid
};

// Restricts a causal mask for a segment that ends in the cells of a square grid, in row-major
// order. A cell attends to the full prefix, and to the cells at most `up` rows above it, `left`
// columns to its left and `right` columns to its right.
struct LocalMask2d {
  int64_t grid_size = 0;  // 0 disables the mask
  int64_t up = 0, left = 0, right = 0;

  // The key must not be after the query. Prefix tokens have negative cell indices.
  TANDEM_HOST_DEVICE bool allows(int query_cell, int key_cell) const {
    if (grid_size == 0 || key_cell < 0) return true;
    const int size = grid_size, column_distance = query_cell % size - key_cell % size;
    return query_cell / size - key_cell / size <= up && column_distance <= left &&
           -column_distance <= right;
  }
};

// Rounds a token count or a length up by less than a quarter, or to a multiple of 128, so that few
// GPU execution plans and CUDA graphs serve all batches.
constexpr int64_t round_up_to_bucket(int64_t count) {
  return round_up(count, std::max<int64_t>(128, std::bit_floor<uint64_t>(count) / 4));
}

// The segments in device memory, for a GPU. Unused slots have length 0. A CUDA graph serves any
// segments that agree in the scalars here.
struct PackedSequences {
  const int32_t* query_offsets;   // [slot_count + 1]
  const int32_t* key_offsets;     // [slot_count + 1]
  const int32_t* key_lengths;     // [slot_count]
  const int32_t* prefix_lengths;  // [slot_count]: Segment::prefix_length
  int64_t slot_count;
  int64_t max_query_length, max_key_length;  // upper bounds
  int64_t query_count, key_count;            // the rows of q and of k
  bool has_contiguous_keys;                  // the segments' keys tile k in order
  bool is_square;                            // each segment has as many keys as queries
  bool has_equal_prefixes;
  bool is_training;  // also in the first pass of a recomputed layer, which has no backward pass
  uint32_t first_token_key;  // for a kernel whose dropout seed comes from the host
};

// [tokens, heads, head_size] with `stride` elements from one token to the next.
struct Heads {
  void* data;
  int64_t stride;
  int64_t queries_per_kv_head = 1;  // for k and v: consecutive query heads that share a head
};

// out = dropout(softmax(scale * (q k' + bias))) v within each segment.
struct Attention {
  Type type;
  int64_t head_count, head_size;
  std::span<const Segment> segments;  // no two share a query or a key
  bool causal;
  float scale;
  Dropout dropout;
  Heads q, k, v, out;
  float* saved_statistics;  // written by `attention` for `attention_backward`

  // Optional: [heads, 2 * max_relative_distance + 1], indexed by key position minus query position,
  // whose magnitude is at most `max_relative_distance`.
  const float* bias = nullptr;
  float* d_bias = nullptr;
  int64_t max_relative_distance = 0;
  LocalMask2d local_mask;
  PackedSequences sequences{};
  bool has_backward = true;

  int64_t get_token_count() const {
    return segments.back().query_begin + segments.back().query_length;
  }

  // A backend does not support a case that needs more scratch memory than this limit, which the
  // memory plan reserves. Libraries pad their workspace for each sequence.
  int64_t get_workspace_limit() const {
    constexpr int64_t kFixedBytes = int64_t{768} << 20, kBytesPerQueryValue = 24;
    return kFixedBytes + kBytesPerQueryValue * sequences.query_count * head_count * head_size;
  }
};

enum class ActivationKind { kGeluTanh, kGelu, kRelu, kSilu, kTanh, kIdentity };

// out = dropout(f(x + bias)). With `gated`, x and the bias have 2 * width columns, and f of the
// first half multiplies the second.
struct Activation {
  Type type;
  int64_t token_count, width;
  ActivationKind kind;
  const void* x;
  const float* bias;  // optional
  bool gated = false;
  Dropout dropout;
};

// Adds weight * z^2 to a row's loss, where z = log(sum(exp(logits - their maximum))).
struct ZLoss {
  float weight = 0;
  bool backprop_through_max = false;  // whether the gradient also flows through that maximum
};

// A row with this target has loss 0, z 0 and no gradient.
constexpr int32_t kIgnoredTarget = -100;

// With `compute_gradient`, overwrites each row of logits with gradient_scale * the gradient of its
// loss. Columns from `class_count` to `stride` are padding: they are ignored and get gradient 0.
struct CrossEntropy {
  Type type;
  int64_t row_count, class_count, stride;
  void* logits;
  const int32_t* targets;
  float* losses;  // [rows], without the z-loss
  bool compute_gradient;
  float gradient_scale;
  ZLoss z_loss;
  float* z = nullptr;       // [rows]; optional
  float* d_bias = nullptr;  // [stride]; optional: accumulates the gradient's rows

  // With tensor parallelism each row is a shard of the vocabulary, and a target in another shard is
  // -1. A first call writes each shard's `z` and `max`. The caller reduces those into
  // `full_row_stats` for a second call.
  bool is_tensor_parallel = false;
  struct FullRowStats {
    float max, z;
    float has_max;  // 1 for the first shard that contains the largest logit, else 0
  };
  float* max = nullptr;                          // [rows]; optional
  const FullRowStats* full_row_stats = nullptr;  // [rows]; optional

  const float* gradient_factor = nullptr;  // optional: one value that multiplies gradient_scale

  TANDEM_HOST_DEVICE float get_gradient_scale() const {
    return gradient_factor != nullptr ? gradient_scale * *gradient_factor : gradient_scale;
  }
};

// A row of that gradient sums to 0, and models whose logits share a large offset, such as GPT-2,
// amplify any remainder. So the row is multiplied by this ratio, to match the rounding of its
// target's entry.
TANDEM_HOST_DEVICE constexpr float compute_rounding_ratio(float exact, float rounded) {
  return exact == 0 ? 1 : rounded / exact;
}

// One step of torch.optim.AdamW on gradient * gradient_scale. It also zeroes the gradient and
// writes the new weights to `compute`.
struct AdamW {
  Type type;
  int64_t size;
  float* master;
  void* compute;  // optional
  float* gradient;
  float* first_moment;
  float* second_moment;
  float gradient_scale, lr, beta1, beta2, eps, weight_decay;
  float one_minus_beta1, one_minus_beta2;    // rounded from doubles, as torch's are
  float bias_correction1, bias_correction2;  // 1 - beta^step
};

// The kernels of one optimizer rule, with the update of the weights that follows them.
struct OptimizerStep {
  enum class Rule { kFlatAdamW, kAdam, kFactored, kMomentum };

  Type type;
  Rule rule;
  bool quantized = false;  // 8-bit moments
};

using Op =
    std::variant<Linear, Embedding, Norm, Rope, Attention, Activation, CrossEntropy, OptimizerStep>;

// One implementation of some or all ops. Call only the ops for which `supports` returns true.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;
  // Reads no array, so the memory planner can call it before anything is allocated.
  virtual bool supports(const Op& op) const = 0;

  // y = x weight' + bias; the bias is optional.
  virtual void linear(const Linear& /*op*/, const void* /*x*/, const void* /*weight*/,
                      const void* /*bias*/, void* /*y*/) {
    throw_unsupported();
  }
  // d_x = d_y weight
  virtual void linear_input_gradient(const Linear& /*op*/, const void* /*d_y*/,
                                     const void* /*weight*/, void* /*d_x*/) {
    throw_unsupported();
  }
  // d_weight += d_y' x, and the optional d_bias += the sum of d_y's rows.
  virtual void linear_weight_gradient(const Linear& /*op*/, const void* /*d_y*/, const void* /*x*/,
                                      float* /*d_weight*/, float* /*d_bias*/) {
    throw_unsupported();
  }

  // The position embedding and both gradients are optional.
  virtual void embedding(const Embedding& /*op*/, const void* /*token_embedding*/,
                         const float* /*position_embedding*/, float* /*out*/) {
    throw_unsupported();
  }
  virtual void embedding_backward(const Embedding& /*op*/, const float* /*d_out*/,
                                  float* /*d_token_embedding*/, float* /*d_position_embedding*/) {
    throw_unsupported();
  }

  virtual void norm(const Norm& /*op*/, const NormForward& /*arrays*/) { throw_unsupported(); }
  virtual void norm_backward(const Norm& /*op*/, const NormBackward& /*arrays*/) {
    throw_unsupported();
  }

  virtual void apply_rope(const Rope& /*op*/, const void* /*x*/, void* /*out*/) {
    throw_unsupported();
  }
  // `x` and `d_norm_weight` are needed only with a norm.
  virtual void apply_rope_backward(const Rope& /*op*/, const void* /*d_out*/, const void* /*x*/,
                                   void* /*d_x*/, float* /*d_norm_weight*/) {
    throw_unsupported();
  }

  // The number of floats in `saved_statistics`.
  virtual int64_t get_attention_saved_size(const Attention& /*op*/) const { throw_unsupported(); }
  virtual void attention(const Attention& /*op*/) { throw_unsupported(); }
  // Overwrites the gradients of every token in a segment.
  virtual void attention_backward(const Attention& /*op*/, Heads /*d_out*/, Heads /*d_q*/,
                                  Heads /*d_k*/, Heads /*d_v*/) {
    throw_unsupported();
  }
  // If false, d_k and d_v have one head per query head, and the caller sums each group.
  virtual bool sums_grouped_gradients() const { return true; }

  virtual void activation(const Activation& /*op*/, void* /*out*/) { throw_unsupported(); }
  // `d_bias` is optional.
  virtual void activation_backward(const Activation& /*op*/, const void* /*d_out*/, void* /*d_x*/,
                                   float* /*d_bias*/) {
    throw_unsupported();
  }

  virtual void cross_entropy(const CrossEntropy& /*op*/) { throw_unsupported(); }

  // *sum = the sum of the squares; not finite if any value is not. It is part of Rule::kFlatAdamW.
  virtual void sum_squares(const float* /*values*/, int64_t /*size*/, double* /*sum*/) {
    throw_unsupported();
  }
  virtual void adamw(const AdamW& /*op*/) { throw_unsupported(); }

  // Each overwrites `*sums`, which is in device memory.
  virtual void compute_adam_update(const Weights& /*weights*/, Moment /*first*/, Moment /*second*/,
                                   const AdamUpdate& /*op*/, SquaredNorms* /*sums*/) {
    throw_unsupported();
  }
  virtual void compute_factored_update(const Weights& /*weights*/, float* /*row_moment*/,
                                       float* /*column_moment*/, const FactoredUpdate& /*op*/,
                                       SquaredNorms* /*sums*/) {
    throw_unsupported();
  }
  virtual void compute_momentum_update(const Weights& /*weights*/, Moment /*first*/,
                                       const MomentumUpdate& /*op*/, SquaredNorms* /*sums*/) {
    throw_unsupported();
  }
  // It is part of Rule::kAdam, with 32-bit moments.
  virtual void apply_update(const Weights& /*weights*/, DeviceScalar /*decay_factor*/,
                            DeviceScalar /*step_size*/) {
    throw_unsupported();
  }

 private:
  [[noreturn]] void throw_unsupported() const {
    throw std::logic_error("the back end '" + std::string(name()) +
                           "' was called for an op that it does not support");
  }
};

}  // namespace tandem::kernels
