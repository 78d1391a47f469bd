// Attention on cuDNN: the supported cases, and the conversion of arrays to its formats.
#include <vector>

#include "tandem/kernels/cuda/libraries/cudnn.h"
#include "tandem/kernels/cuda/vector.cuh"

namespace tandem::kernels::cuda {
namespace {

using cudnn::AttentionShape;
using cudnn::Pass;

constexpr int kThreadCount = 256;

struct SequenceArrays {
  int32_t* query_lengths;
  int64_t *query_offsets, *key_offsets, *output_offsets, *statistics_offsets;
  int64_t *dropout_seed, *dropout_offset;
};

__global__ void write_sequence_arrays(Attention op, SequenceArrays arrays) {
  const int64_t slot = int64_t{blockIdx.x} * kThreadCount + threadIdx.x;
  if (slot > op.sequences.slot_count) return;
  const int64_t query = op.sequences.query_offsets[slot];
  arrays.query_offsets[slot] = query * op.q.stride;
  arrays.key_offsets[slot] = op.sequences.key_offsets[slot] * op.k.stride;
  arrays.output_offsets[slot] = query * op.out.stride;
  arrays.statistics_offsets[slot] = query * op.head_count;
  if (slot < op.sequences.slot_count) {
    arrays.query_lengths[slot] = op.sequences.query_offsets[slot + 1] - query;
  } else if (op.dropout.token_keys != nullptr) {
    // Derived on the device, so that a CUDA graph replays with new masks.
    *arrays.dropout_seed = op.dropout.get_token_stream(0);
    *arrays.dropout_offset = 0;
  }
}

// All sequences share one [heads or 1, length, length] bias. A block writes one row.
template <typename T>
__global__ void expand_bias(Attention op, T* bias) {
  constexpr float kMasked = -30000;  // finite in fp16
  const int length = op.sequences.max_key_length;
  const int query = blockIdx.x % length, head = blockIdx.x / length;
  const int prefix_length = op.bias == nullptr ? op.sequences.prefix_lengths[0] : 0;
  for (int key = threadIdx.x; key < length; key += kThreadCount) {
    const float value =
        op.bias != nullptr
            ? op.scale * op.bias[head * (2 * op.max_relative_distance + 1) +
                                 op.max_relative_distance + key - query]
            : (op.local_mask.allows(query - prefix_length, key - prefix_length) ? 0 : kMasked);
    bias[int64_t{blockIdx.x} * length + key] = static_cast<T>(value);
  }
}

// Sums its gradient along the diagonals. A block handles kBiasRows rows, a diagonal per thread.
constexpr int kBiasRows = 16;

template <typename T>
__global__ void reduce_bias_gradient(Attention op, const T* d_bias) {
  const int length = op.sequences.max_key_length, chunk_count = length / kBiasRows;
  const int64_t head = blockIdx.x / chunk_count;
  const int first_query = blockIdx.x % chunk_count * kBiasRows;
  const int end = op.causal ? 1 : length - first_query;
  for (int distance = 1 - first_query - kBiasRows + static_cast<int>(threadIdx.x); distance < end;
       distance += kThreadCount) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kBiasRows; ++i) {
      const int query = first_query + i, key = query + distance;
      if (key >= 0 && key < length) {
        sum += static_cast<float>(d_bias[(head * length + query) * length + key]);
      }
    }
    atomicAdd(
        op.d_bias + head * (2 * op.max_relative_distance + 1) + op.max_relative_distance + distance,
        op.scale * sum);
  }
}

// Compute capabilities 8 and 12 run older kernels, which do not support packed statistics and are
// no faster than FlashAttention.
bool has_fast_kernels() {
  const int major = get_properties().capability / 10;
  return major == 9 || major == 10;
}

AttentionShape make_shape(const Attention& op) {
  const PackedSequences& sequences = op.sequences;
  return {.type = op.type,
          .slot_count = sequences.slot_count,
          .heads = op.head_count,
          .key_heads = op.head_count / op.k.queries_per_kv_head,
          .head_size = op.head_size,
          .max_query_length = sequences.max_query_length,
          .max_key_length = sequences.max_key_length,
          .max_query_count = round_up_to_bucket(sequences.query_count),
          .max_key_count = round_up_to_bucket(sequences.key_count),
          .query_stride = op.q.stride,
          .key_stride = op.k.stride,
          .bias_heads = op.bias != nullptr ? op.head_count : (op.local_mask.grid_size > 0 ? 1 : 0),
          .bias_gradient = op.bias != nullptr && sequences.is_training,
          .causal = op.causal,
          .ragged_statistics = has_fast_kernels(),
          .scale = op.scale,
          .dropout_rate = static_cast<float>(op.dropout.get_rate())};
}

int64_t get_bias_bytes(const AttentionShape& shape) {
  return 2 * shape.bias_heads * shape.max_query_length * shape.max_key_length;
}

// One pass, with the scratch memory that it needs.
class Call {
 public:
  explicit Call(const Attention& op) : op_(op), shape_(make_shape(op)) {
    using enum cudnn::Array;
    arrays_ = {op.q.data, op.k.data, op.v.data, op.out.data, op.saved_statistics};

    constexpr int64_t kAlignedCount = 32, kVectorCount = 7;
    const int64_t size = round_up(shape_.slot_count + 1, kAlignedCount);
    auto* const base = static_cast<int64_t*>(allocate(kVectorCount * size * sizeof(int64_t)));
    const SequenceArrays sequences{reinterpret_cast<int32_t*>(base),
                                   base + size,
                                   base + 2 * size,
                                   base + 3 * size,
                                   base + 4 * size,
                                   base + 5 * size,
                                   base + 6 * size};
    launch(write_sequence_arrays, {ceil_div(shape_.slot_count + 1, kThreadCount), kThreadCount}, op,
           sequences);
    arrays_[kQueryLengths] = sequences.query_lengths;
    arrays_[kKeyLengths] = const_cast<int32_t*>(op.sequences.key_lengths);
    arrays_[kQueryOffsets] = sequences.query_offsets;
    arrays_[kKeyOffsets] = sequences.key_offsets;
    arrays_[kOutputOffsets] = sequences.output_offsets;
    if (shape_.ragged_statistics) arrays_[kStatisticsOffsets] = sequences.statistics_offsets;
    if (shape_.dropout_rate > 0) {
      arrays_[kDropoutSeed] = sequences.dropout_seed;
      arrays_[kDropoutOffset] = sequences.dropout_offset;
    }
    if (shape_.bias_heads == 0) return;
    arrays_[kBias] = allocate(get_bias_bytes(shape_));
    dispatch_type(op.type, [&]<typename T>(T) {
      launch(expand_bias<T>, {shape_.bias_heads * shape_.max_query_length, kThreadCount}, op,
             static_cast<T*>(arrays_[kBias]));
    });
  }

  void run_forward() { run(Pass::kForward); }

  void run_backward(Heads d_out, Heads d_q, Heads d_k, Heads d_v) {
    using enum cudnn::Array;
    arrays_[kOutputGradient] = d_out.data;
    arrays_[kQueryGradient] = d_q.data;
    arrays_[kKeyGradient] = d_k.data;
    arrays_[kValueGradient] = d_v.data;
    if (!shape_.bias_gradient) return run(Pass::kBackward);

    arrays_[kBiasGradient] = allocate(get_bias_bytes(shape_));
    fill_zero(arrays_[kBiasGradient], get_bias_bytes(shape_), get_host().get_stream());
    run(Pass::kBackward);
    dispatch_type(op_.type, [&]<typename T>(T) {
      launch(reduce_bias_gradient<T>,
             {op_.head_count * shape_.max_key_length / kBiasRows, kThreadCount}, op_,
             static_cast<const T*>(arrays_[kBiasGradient]));
    });
  }

 private:
  void* allocate(int64_t bytes) { return scratch_.emplace_back(get_host().allocate(bytes)).get(); }

  void run(Pass pass) {
    void* const workspace = allocate(cudnn::get_workspace_bytes(shape_, pass).value());
    cudnn::run_attention(shape_, pass, arrays_, workspace, get_host().get_stream());
  }

  const Attention& op_;
  AttentionShape shape_;
  cudnn::Arrays arrays_{};
  std::vector<std::shared_ptr<void>> scratch_;
};

class CudnnBackend final : public Backend {
 public:
  std::string_view name() const override { return "cudnn"; }

  bool supports(const Op& any) const override {
    const auto* op = std::get_if<Attention>(&any);
    if (op == nullptr || op->type == Type::kFloat32 || op->head_size % 8 != 0 ||
        get_properties().capability < 80) {
      return false;
    }
    const PackedSequences& sequences = op->sequences;
    const bool has_bias = op->bias != nullptr || op->local_mask.grid_size > 0;
    // Its causal mask and the shared bias align the first query with the first key.
    if (!sequences.has_contiguous_keys || ((op->causal || has_bias) && !sequences.is_square) ||
        (op->local_mask.grid_size > 0 && !sequences.has_equal_prefixes)) {
      return false;
    }
    // A plan takes seconds to compile, which is justified in training, or if flash does not support
    // the case.
    if (!has_bias && !(sequences.is_training && has_fast_kernels())) return false;

    const AttentionShape shape = make_shape(*op);
    const auto fits = [&](Pass pass) {
      const std::optional<int64_t> bytes = cudnn::get_workspace_bytes(shape, pass);
      return bytes && *bytes + 2 * get_bias_bytes(shape) <= op->get_workspace_limit();
    };
    return fits(Pass::kForward) && (!sequences.is_training || fits(Pass::kBackward));
  }

  int64_t get_attention_saved_size(const Attention& op) const override {
    const AttentionShape shape = make_shape(op);
    return op.head_count * (shape.ragged_statistics ? shape.max_query_count
                                                    : shape.slot_count * shape.max_query_length);
  }

  void attention(const Attention& op) override { Call(op).run_forward(); }

  void attention_backward(const Attention& op, Heads d_out, Heads d_q, Heads d_k,
                          Heads d_v) override {
    Call(op).run_backward(d_out, d_q, d_k, d_v);
  }
};

}  // namespace

Backend& get_cudnn_backend() {
  static CudnnBackend instance;
  return instance;
}

}  // namespace tandem::kernels::cuda
