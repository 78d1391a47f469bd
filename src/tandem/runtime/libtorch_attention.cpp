#include "tandem/runtime/libtorch_attention.h"

#include <ATen/Context.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/from_blob.h>

#include "tandem/runtime/gpu.h"
#include "tandem/runtime/heads.h"

namespace tandem::runtime {
namespace {

// A call's arrays as tensors.
struct AttentionTensors {
  explicit AttentionTensors(const kernels::Attention& op) : op(op), sequences(op.sequences) {}

  static Tensor wrap(const void* data, at::IntArrayRef shape, c10::ScalarType type) {
    return at::from_blob(const_cast<void*>(data), shape, at::device(get_gpu().device).dtype(type));
  }
  Tensor wrap_heads(const kernels::Heads& heads, int64_t token_count, int64_t head_count) const {
    return at::from_blob(heads.data, {token_count, head_count, op.head_size},
                         {heads.stride, op.head_size, 1},
                         at::device(get_gpu().device).dtype(to_scalar_type(op.type)));
  }
  Tensor wrap_queries(const kernels::Heads& heads) const {
    return wrap_heads(heads, sequences.query_count, op.head_count);
  }
  Tensor wrap_keys(const kernels::Heads& heads) const {
    return wrap_heads(heads, sequences.key_count, op.head_count / op.k.queries_per_kv_head);
  }

  const kernels::Attention& op;
  const kernels::PackedSequences& sequences;
  Heads heads{wrap_queries(op.q), wrap_keys(op.k), wrap_keys(op.v)};
  Tensor out = wrap_queries(op.out);
  Tensor query_offsets = wrap(sequences.query_offsets, {sequences.slot_count + 1}, at::kInt);
  Tensor key_offsets = wrap(sequences.key_offsets, {sequences.slot_count + 1}, at::kInt);
  // For keys in a cache, with gaps between the sequences. The backward passes do not accept it.
  std::optional<Tensor> key_lengths =
      sequences.has_contiguous_keys
          ? std::nullopt
          : std::optional(wrap(sequences.key_lengths, {sequences.slot_count}, at::kInt));
};

// Neither kernel accepts a bias on packed sequences, and both load 16 bytes at a time.
const kernels::Attention* get_plain_attention(const kernels::Op& any) {
  const auto* op = std::get_if<kernels::Attention>(&any);
  return op != nullptr && op->bias == nullptr && op->local_mask.grid_size == 0 &&
                 op->head_size * c10::elementSize(to_scalar_type(op->type)) % 16 == 0
             ? op
             : nullptr;
}

class FlashBackend final : public kernels::Backend {
 public:
  std::string_view name() const override { return "flash"; }

  bool supports(const kernels::Op& any) const override {
    const kernels::Attention* op = get_plain_attention(any);
    const int capability = get_gpu().capability;
    if (op == nullptr || op->type == kernels::Type::kFloat32 || capability < 80) return false;
    // On compute capabilities 8.6 and 8.9 the backward pass supports heads of up to 192.
    if (op->head_size > (capability == 80 || capability == 90 ? 256 : 192)) return false;
    // Its float32 query gradient has 128 rows of padding for each slot.
    const kernels::PackedSequences& sequences = op->sequences;
    const int64_t row_count = sequences.query_count + 128 * sequences.slot_count;
    const int64_t bytes =
        op->head_count * round_up(op->head_size, 32) * (4 * row_count + 12 * sequences.key_count);
    return !sequences.is_training || bytes <= op->get_workspace_limit();
  }

  // The generator's state, and then the log-sum-exp.
  int64_t get_attention_saved_size(const kernels::Attention& op) const override {
    return kStateSize + op.head_count * op.sequences.query_count;
  }

  void attention(const kernels::Attention& op) override {
    const AttentionTensors t(op);
    const double rate = op.dropout.get_rate();
    if (rate > 0) {
      // It generates its own masks. Seeding each call reproduces them on resume and in
      // recomputation.
      ++host_input_count;
      at::Generator generator = at::globalContext().defaultGenerator(get_gpu().device);
      generator.set_current_seed((RandomKey(op.sequences.first_token_key) / op.dropout.index_offset)
                                     .bits(op.dropout.salt));
    }
    const auto [out, log_sum_exp, state, unused, mask] = at::_flash_attention_forward(
        t.heads.q, t.heads.k, t.heads.v, t.query_offsets, t.key_offsets,
        op.sequences.max_query_length, op.sequences.max_key_length, rate, op.causal,
        /*return_debug_mask=*/false, op.scale, /*window_size_left=*/std::nullopt,
        /*window_size_right=*/std::nullopt, t.key_lengths);
    t.out.copy_(out);
    if (!op.has_backward) return;
    get_log_sum_exp(op).copy_(log_sum_exp);
    if (rate > 0) get_state(op).copy_(state);
  }

  void attention_backward(const kernels::Attention& op, kernels::Heads d_out, kernels::Heads d_q,
                          kernels::Heads d_k, kernels::Heads d_v) override {
    const AttentionTensors t(op);
    const auto [q, k, v] = at::_flash_attention_backward(
        t.wrap_queries(d_out), t.heads.q, t.heads.k, t.heads.v, t.out, get_log_sum_exp(op),
        t.query_offsets, t.key_offsets, op.sequences.max_query_length, op.sequences.max_key_length,
        op.dropout.get_rate(), op.causal, get_state(op), /*unused=*/get_state(op), op.scale);
    t.wrap_queries(d_q).copy_(q);
    t.wrap_keys(d_k).copy_(k);
    t.wrap_keys(d_v).copy_(v);
  }

 private:
  static constexpr int64_t kStateSize = 64;  // in floats, which keeps what follows aligned

  static Tensor get_state(const kernels::Attention& op) {
    return AttentionTensors::wrap(op.saved_statistics, {2}, at::kUInt64);
  }
  static Tensor get_log_sum_exp(const kernels::Attention& op) {
    return AttentionTensors::wrap(op.saved_statistics + kStateSize,
                                  {op.head_count, op.sequences.query_count}, at::kFloat);
  }
};

// One batch entry contains all sequences, with a key head for each query head.
class EfficientBackend final : public kernels::Backend {
 public:
  std::string_view name() const override { return "efficient"; }

  bool supports(const kernels::Op& any) const override {
    const kernels::Attention* op = get_plain_attention(any);
    // On packed sequences its backward and forward passes generate different dropout masks.
    if (op == nullptr || op->dropout.get_rate() > 0) return false;
    // Its float32 gradients have the maximum length for each slot.
    const kernels::PackedSequences& sequences = op->sequences;
    const int64_t row_count =
        sequences.slot_count *
        (sequences.max_query_length + (op->head_size > 128 ? 2 * sequences.max_key_length : 0));
    return !sequences.is_training || 4 * row_count * op->head_count * round_up(op->head_size, 64) <=
                                         op->get_workspace_limit();
  }

  int64_t get_attention_saved_size(const kernels::Attention& op) const override {
    return op.has_backward ? op.sequences.slot_count * op.head_count * op.sequences.max_query_length
                           : 0;
  }

  void attention(const kernels::Attention& op) override {
    const AttentionTensors t(op);
    const auto [q, k, v] = repeat_kv_heads(t.heads);
    const auto results = at::_efficient_attention_forward(
        q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), /*bias=*/std::nullopt, t.query_offsets,
        t.key_offsets, op.sequences.max_query_length, op.sequences.max_key_length, /*dropout_p=*/0,
        get_mask_type(op), /*compute_log_sumexp=*/op.has_backward, op.scale, t.key_lengths);
    t.out.copy_(std::get<0>(results)[0]);
    if (op.has_backward) get_log_sum_exp(op).copy_(std::get<1>(results));
  }

  void attention_backward(const kernels::Attention& op, kernels::Heads d_out, kernels::Heads d_q,
                          kernels::Heads d_k, kernels::Heads d_v) override {
    const AttentionTensors t(op);
    const auto [q, k, v] = repeat_kv_heads(t.heads);
    const Tensor no_seed = q.new_empty({}, at::kLong);
    const auto [q_gradient, k_gradient, v_gradient, no_bias] = at::_efficient_attention_backward(
        t.wrap_queries(d_out).unsqueeze(0), q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0),
        /*bias=*/std::nullopt, t.out.unsqueeze(0), t.query_offsets, t.key_offsets,
        op.sequences.max_query_length, op.sequences.max_key_length, get_log_sum_exp(op),
        /*dropout_p=*/0, no_seed, no_seed, get_mask_type(op), /*bias_requires_grad=*/false,
        op.scale);
    const auto sum_groups = [&](const Tensor& x) {
      return op.k.queries_per_kv_head == 1 ? x
                                           : x.unflatten(1, {-1, op.k.queries_per_kv_head}).sum(2);
    };
    t.wrap_queries(d_q).copy_(q_gradient[0]);
    t.wrap_keys(d_k).copy_(sum_groups(k_gradient[0]));
    t.wrap_keys(d_v).copy_(sum_groups(v_gradient[0]));
  }

 private:
  static int64_t get_mask_type(const kernels::Attention& op) {
    constexpr int64_t kNoMask = 0, kCausalFromBottomRight = 2;
    return op.causal ? kCausalFromBottomRight : kNoMask;
  }
  static Tensor get_log_sum_exp(const kernels::Attention& op) {
    return AttentionTensors::wrap(
        op.saved_statistics,
        {op.sequences.slot_count, op.head_count, op.sequences.max_query_length}, at::kFloat);
  }
};

}  // namespace

kernels::Backend& get_flash_backend() {
  static FlashBackend instance;
  return instance;
}

kernels::Backend& get_efficient_backend() {
  static EfficientBackend instance;
  return instance;
}

}  // namespace tandem::runtime
