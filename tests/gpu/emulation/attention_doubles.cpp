// The test doubles of the cuDNN adapter, and of LibTorch's flash and memory-efficient operators.
// They enforce the constraints in those libraries' sources, and generate their own dropout masks.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/rand.h>
#include <torch/library.h>

#include "gpu/emulation/arrays.h"
#include "gpu/emulation/emulation.h"
#include "tandem/kernels/cuda/libraries/cudnn.h"
#include "tandem/runtime/device.h"

namespace tandem::emulation {
namespace {

using at::Tensor;

// One sequence. Tensors are [tokens, heads, size], and the log-sum-exp is [heads, tokens].
struct Sequence {
  Tensor q, k, v, out, log_sum_exp;
  Tensor bias;
  double scale;
  std::optional<int64_t> diagonal;  // of the causal mask
  double dropout_rate = 0;
  uint64_t seed = 0;

  // [query heads, tokens, size] in float32.
  Tensor expand(const Tensor& x) const {
    return x.to(at::kFloat).repeat_interleave(q.size(1) / x.size(1), 1).transpose(0, 1);
  }

  Tensor compute_scores() const {
    const Tensor scores = expand(q).matmul(expand(k).mT()).mul_(scale);
    if (bias.defined()) scores.add_(bias);
    if (diagonal)
      scores.add_(scores.new_full({q.size(0), k.size(0)}, -INFINITY).triu_(*diagonal + 1));
    return scores;
  }

  Tensor sample_dropout_factors() const {
    const Tensor uniform =
        at::rand({q.size(1), q.size(0), k.size(0)}, at::detail::createCPUGenerator(seed));
    return uniform.ge(dropout_rate).to(at::kFloat).div_(1 - dropout_rate);
  }

  void run_forward() const {
    const Tensor scores = compute_scores();
    if (log_sum_exp.defined()) log_sum_exp.copy_(scores.logsumexp(2));
    out.copy_(scores.softmax(2).mul_(sample_dropout_factors()).matmul(expand(v)).transpose(0, 1));
  }

  // Returns the gradient of the scores.
  Tensor run_backward(const Tensor& d_out, const Tensor& d_q, const Tensor& d_k,
                      const Tensor& d_v) const {
    const Tensor weights = compute_scores().sub_(log_sum_exp.unsqueeze(2)).exp_();
    const Tensor factors = sample_dropout_factors(), d = expand(d_out);
    const Tensor delta = d.mul(expand(out)).sum(2, /*keepdim=*/true);
    const Tensor d_scores = d.matmul(expand(v).mT()).mul_(factors).sub_(delta).mul_(weights);
    const auto store = [](const Tensor& target, const Tensor& by_head) {
      target.copy_(by_head.unflatten(0, {target.size(1), -1}).sum(1).transpose(0, 1));
    };
    store(d_q, d_scores.matmul(expand(k)).mul_(scale));
    store(d_k, d_scores.mT().matmul(expand(q)).mul_(scale));
    store(d_v, weights.mul(factors).mT().matmul(d));
    return d_scores;
  }
};

// A call of one of LibTorch's four operators. Their arguments are read by name, since later
// releases add more.
class LibTorchCall {
 public:
  LibTorchCall(const c10::OperatorHandle& op, c10::Stack& stack)
      : schema_(op.schema()), arguments_(torch::jit::pop(stack, schema_.arguments().size())) {}

  c10::Stack run() const {
    const Tensor q = get_heads("query"), k = get_heads("key"), v = get_heads("value");
    const Tensor query_offsets = get(is_flash_ ? "cum_seq_q" : "cu_seqlens_q").toTensor();
    const Tensor key_offsets = get(is_flash_ ? "cum_seq_k" : "cu_seqlens_k").toTensor();
    const c10::IValue key_lengths = get(is_flash_ ? "seqused_k" : "seqlen_k");
    const int64_t max_query_length = get(is_flash_ ? "max_q" : "max_seqlen_q").toInt();
    const int64_t max_key_length = get(is_flash_ ? "max_k" : "max_seqlen_k").toInt();
    const int64_t slot_count = query_offsets.size(0) - 1;
    const double rate = get("dropout_p").toDouble();
    validate(q, k, rate);

    const Tensor out = is_backward_ ? get_heads("out") : q.new_empty(q.sizes());
    const Tensor log_sum_exp =
        is_backward_ ? get("logsumexp").toTensor()
        : is_flash_
            ? q.new_empty({q.size(1), q.size(0)}, at::kFloat)
            : q.new_empty({slot_count, q.size(1), round_up(max_query_length, 32)}, at::kFloat);
    const Tensor state =
        is_backward_ && is_flash_ ? get("rng_state").toTensor() : q.new_empty({2}, at::kUInt64);
    if (!is_backward_)
      *state.data_ptr<uint64_t>() = at::globalContext().defaultGenerator(c10::kCPU).current_seed();
    const Tensor d_q = q.new_empty(q.sizes()), d_k = k.new_empty(k.sizes()),
                 d_v = v.new_empty(v.sizes());
    for (int64_t slot = 0; slot < slot_count; ++slot) {
      const auto read = [slot](const Tensor& x, int offset = 0) {
        return x.const_data_ptr<int32_t>()[slot + offset];
      };
      const int64_t query_length = read(query_offsets, 1) - read(query_offsets);
      const int64_t key_length = key_lengths.isNone() ? read(key_offsets, 1) - read(key_offsets)
                                                      : read(key_lengths.toTensor());
      TORCH_CHECK(query_length <= max_query_length && key_length <= max_key_length,
                  "a sequence exceeds the maximum length");
      if (query_length == 0) continue;
      const auto slice_queries = [&](const Tensor& x) {
        return x.narrow(0, read(query_offsets), query_length);
      };
      const auto slice_keys = [&](const Tensor& x) {
        return x.narrow(0, read(key_offsets), key_length);
      };
      const bool causal =
          is_flash_ ? get("is_causal").toBool() : get("custom_mask_type").toInt() == 2;
      const Sequence sequence{
          .q = slice_queries(q),
          .k = slice_keys(k),
          .v = slice_keys(v),
          .out = slice_queries(out),
          .log_sum_exp = is_flash_ ? slice_queries(log_sum_exp.t()).t()
                                   : log_sum_exp[slot].narrow(1, 0, query_length),
          .scale = get("scale").toDouble(),
          .diagonal = causal ? std::optional(key_length - query_length) : std::nullopt,
          .dropout_rate = rate,
          .seed = *state.data_ptr<uint64_t>() + slot};
      if (is_backward_) {
        sequence.run_backward(slice_queries(get_heads(is_flash_ ? "grad_out" : "grad_out_")),
                              slice_queries(d_q), slice_keys(d_k), slice_keys(d_v));
      } else {
        sequence.run_forward();
      }
    }
    if (is_flash_)
      return is_backward_ ? c10::Stack{d_q, d_k, d_v}
                          : c10::Stack{out, log_sum_exp, state, Tensor(), Tensor()};
    if (is_backward_) return {d_q.unsqueeze(0), d_k.unsqueeze(0), d_v.unsqueeze(0), Tensor()};
    return {out.unsqueeze(0), log_sum_exp, Tensor(), Tensor(), max_query_length, max_key_length};
  }

 private:
  c10::IValue get(const char* name) const {
    const auto index = schema_.argumentIndexWithName(name);
    return index ? arguments_[*index] : c10::IValue();
  }

  Tensor get_heads(const char* name) const {
    const Tensor x = get(name).toTensor();
    TORCH_CHECK(x.stride(-1) == 1 && x.stride(-3) * x.element_size() % 16 == 0 &&
                    reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0,
                name, " is not aligned to 16 bytes");
    TORCH_CHECK(is_flash_ || x.size(0) == 1, "packed sequences must have batch size 1");
    return is_flash_ ? x : x[0];
  }

  void validate(const Tensor& q, const Tensor& k, double dropout_rate) const {
    TORCH_CHECK(q.size(2) * q.element_size() % 16 == 0, "a head must be a multiple of 16 bytes");
    if (is_flash_) {
      TORCH_CHECK(
          get_settings().properties.capability >= 80 && q.element_size() == 2 && q.size(2) <= 256,
          "flash attention needs compute capability 8.0, 16 bits and heads of up to 256");
    } else {
      TORCH_CHECK(q.size(1) == k.size(1) && dropout_rate == 0 && get("bias").isNone(),
                  "on packed sequences the efficient kernel has no grouped keys, dropout or bias");
    }
  }

  const c10::FunctionSchema& schema_;
  c10::Stack arguments_;
  bool is_flash_ = schema_.name().contains("flash"),
       is_backward_ = schema_.name().contains("backward");
};

void run_libtorch_double(const c10::OperatorHandle& op, c10::Stack* stack) {
  std::ranges::move(LibTorchCall(op, *stack).run(), std::back_inserter(*stack));
}

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  for (const char* name : {"_flash_attention_forward", "_flash_attention_backward",
                           "_efficient_attention_forward", "_efficient_attention_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_libtorch_double>());
  }
}

namespace cudnn = kernels::cuda::cudnn;

void run_cudnn_double(const cudnn::AttentionShape& shape, cudnn::Pass pass,
                      const cudnn::Arrays& arrays) {
  using enum cudnn::Array;
  constexpr int kAlignment = 16;
  const std::string& fault = get_settings().cudnn_fault;
  const c10::ScalarType type = runtime::to_scalar_type(shape.type);
  const auto read = [&](cudnn::Array array, c10::ScalarType index_type, int64_t index) {
    return wrap_array(arrays[array], {index + 1}, {1}, index_type, kAlignment)[index]
        .item<int64_t>();
  };
  const auto wrap_bias = [&](cudnn::Array array) {
    const int64_t rows = shape.max_query_length, columns = shape.max_key_length;
    return wrap_array(arrays[array], {shape.bias_heads, rows, columns},
                      {rows * columns, columns, 1}, type, kAlignment);
  };
  const bool has_bias_gradient = pass == cudnn::Pass::kBackward && shape.bias_gradient;
  const Tensor d_bias =
      has_bias_gradient ? wrap_bias(kBiasGradient).to(at::kFloat).zero_() : Tensor();
  TORCH_CHECK(read(kOutputOffsets, at::kLong, shape.slot_count) <=
                  shape.max_query_count * shape.heads * shape.head_size,
              "cuDNN: there are more tokens than max_total_seq_len");

  for (int64_t slot = 0; slot < shape.slot_count; ++slot) {
    const int64_t query_length = read(kQueryLengths, at::kInt, slot),
                  key_length = read(kKeyLengths, at::kInt, slot);
    TORCH_CHECK(query_length <= shape.max_query_length && key_length <= shape.max_key_length,
                "cuDNN: a sequence exceeds the maximum length");
    if (query_length == 0) continue;
    const auto wrap_heads = [&](cudnn::Array array, cudnn::Array offsets, int64_t tokens,
                                int64_t heads, int64_t stride) {
      return wrap_array(static_cast<uint16_t*>(arrays[array]) + read(offsets, at::kLong, slot),
                        {tokens, heads, shape.head_size}, {stride, shape.head_size, 1}, type,
                        kAlignment);
    };
    const auto slice_queries = [&](cudnn::Array array) {
      return wrap_heads(array, kQueryOffsets, query_length, shape.heads, shape.query_stride);
    };
    const auto slice_keys = [&](cudnn::Array array) {
      return wrap_heads(array, kKeyOffsets, key_length, shape.key_heads, shape.key_stride);
    };
    const auto slice_outputs = [&](cudnn::Array array) {
      return wrap_heads(array, kOutputOffsets, query_length, shape.heads,
                        shape.heads * shape.head_size);
    };
    const auto get_corner = [&](const Tensor& x) {
      return x.narrow(1, 0, query_length).narrow(2, 0, key_length);
    };
    auto* const statistics = static_cast<float*>(arrays[kStatistics]);
    const Sequence sequence{
        .q = slice_queries(kQuery),
        .k = slice_keys(kKey),
        .v = slice_keys(kValue),
        .out = slice_outputs(kOutput),
        .log_sum_exp = shape.ragged_statistics
                           ? wrap_array(statistics + read(kStatisticsOffsets, at::kLong, slot),
                                        {shape.heads, query_length}, {1, shape.heads}, at::kFloat,
                                        sizeof(float))
                           : wrap_array(statistics + slot * shape.heads * shape.max_query_length,
                                        {shape.heads, query_length}, {shape.max_query_length, 1},
                                        at::kFloat, sizeof(float)),
        .bias = shape.bias_heads > 0 ? get_corner(wrap_bias(kBias)) : Tensor(),
        .scale = shape.scale,
        .diagonal = shape.causal ? std::optional<int64_t>(0) : std::nullopt,
        .dropout_rate = fault == "coarse-dropout" ? std::round(16 * shape.dropout_rate) / 16
                                                  : shape.dropout_rate,
        .seed = shape.dropout_rate > 0
                    ? mix64(read(kDropoutSeed, at::kLong, 0) + read(kDropoutOffset, at::kLong, 0)) +
                          slot
                    : 0};
    if (pass == cudnn::Pass::kForward) {
      sequence.run_forward();
      continue;
    }
    const Tensor d_scores =
        sequence.run_backward(slice_outputs(kOutputGradient), slice_queries(kQueryGradient),
                              slice_keys(kKeyGradient), slice_keys(kValueGradient));
    if (has_bias_gradient) get_corner(d_bias).add_(d_scores);
    if (fault == "wrong-gradient") slice_keys(kKeyGradient).mul_(1.2);
  }
  if (has_bias_gradient) wrap_bias(kBiasGradient).copy_(d_bias);
}

}  // namespace
}  // namespace tandem::emulation

namespace tandem::kernels::cuda::cudnn {

std::optional<int64_t> get_workspace_bytes(const AttentionShape& shape, Pass pass) {
  const int major = get_properties().capability / 10;
  const bool is_backward = pass == Pass::kBackward;
  if (major < 8 || shape.type == Type::kFloat32 || shape.head_size % 8 != 0 ||
      shape.head_size > (major == 9 ? 256 : 128) || shape.heads % shape.key_heads != 0 ||
      (is_backward && shape.ragged_statistics && (major == 8 || major == 12)) ||
      (is_backward && shape.bias_gradient && major == 10)) {
    return std::nullopt;
  }
  return is_backward ? 4 * shape.max_query_count * shape.query_stride : 0;
}

void run_attention(const AttentionShape& shape, Pass pass, const Arrays& arrays, void* workspace,
                   void* /*stream*/) {
  emulation::enqueue([=] {
    emulation::wrap_array(workspace, {get_workspace_bytes(shape, pass).value()}, {1}, at::kByte,
                          16);
    emulation::run_cudnn_double(shape, pass, arrays);
  });
}

}  // namespace tandem::kernels::cuda::cudnn
