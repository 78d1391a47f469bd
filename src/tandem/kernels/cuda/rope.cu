// RoPE, with an optional RMSNorm of each head before it. A thread handles 8 channels of a head, and
// reads their partners again from the cache.
#include <bit>

#include "tandem/kernels/cuda/reduce.cuh"

namespace tandem::kernels::cuda {
namespace {

constexpr int kChannels = 8, kThreadCount = 256;
using Channels = Vector<kChannels>;

// One thread's channels within a head, and their partners. With N = 8 each set is one aligned
// vector, and otherwise it is accessed by element.
template <int N>
struct HeadSlice {
  int first, head_size, rotary_dim;
  bool is_neox_style;

  __device__ int get_partner(int channel) const {
    const int half = rotary_dim / 2;
    return is_neox_style ? channel + (channel < half ? half : -half) : channel ^ 1;
  }

  // Channels from `count` on read as 0.
  template <typename T>
  __device__ Channels load(const T* head, int count) const {
    if constexpr (N == kChannels) {
      return Columns<N>{first, count}.load(head);
    } else {
      Channels x;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) x[i] = Columns<1>{first + i, count}.load(head)[0];
      return x;
    }
  }

  template <typename T>
  __device__ Channels load_partners(const T* head) const {
    Channels x;
    if constexpr (N == kChannels) {
      if (first >= rotary_dim) return x;
      const Channels loaded =
          Columns<N>{is_neox_style ? get_partner(first) : first, head_size}.load(head);
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = is_neox_style ? loaded[i] : loaded[i ^ 1];
    } else {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        if (first + i < rotary_dim)
          x[i] = Columns<1>{get_partner(first + i), head_size}.load(head)[0];
      }
    }
    return x;
  }

  template <typename T>
  __device__ void store(T* head, const Channels& x) const {
    if constexpr (N == kChannels) {
      Columns<N>{first, head_size}.store(head, 0, x);
    } else {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        Columns<1>{first + i, head_size}.store(head, 0, Vector<1>{{x[i]}});
      }
    }
  }
};

// `source` is x, or with kBackward the gradient of the output. A head uses `lane_count` threads,
// and each thread handles `iteration_count` heads.
template <typename T, int N, bool kNorm, bool kBackward>
__global__ void __launch_bounds__(kThreadCount, N == 1 ? 1 : 0)
    rope_heads(Rope op, const T* source, const T* x, T* out, float* d_weight, uint32_t lane_count,
               uint32_t heads_per_token, int iteration_count) {
  const int head_size = op.head_size, rotary_dim = op.rotary_dim;
  const int64_t head_count = op.token_count * heads_per_token;
  Channels d_weight_sums;
  for (int iteration = 0; iteration < iteration_count; ++iteration) {
    const uint64_t thread =
        (uint64_t{blockIdx.x} * iteration_count + iteration) * kThreadCount + threadIdx.x;
    // lane_count is a power of 2.
    const int64_t head = thread >> __popc(lane_count - 1), token = head / heads_per_token;
    const int index = head - token * heads_per_token;
    const bool exists = head < head_count;
    const HeadSlice<N> slice{
        static_cast<int>(thread & (lane_count - 1)) * kChannels, exists ? head_size : 0,
        exists && index < op.rotated_head_count ? rotary_dim : 0, op.is_neox_style};
    const int64_t offset = exists ? head * head_size : 0;
    const float* const cos_sin = op.cos_sin + (exists ? token * 2 * rotary_dim : 0);
    Channels y = slice.load(source + offset, slice.head_size);
    Channels partners = slice.load_partners(source + offset);
    const Channels cos = slice.load(cos_sin, slice.rotary_dim);
    const Channels sin = slice.load(cos_sin + rotary_dim, slice.rotary_dim);

    const bool normalized = kNorm && exists && index < op.normalized_head_count;
    Channels input, weight;
    float rstd = 1;
    if constexpr (kNorm) {
      input = kBackward ? slice.load(x + offset, normalized ? head_size : 0) : y;
      weight = slice.load(op.norm_weight, head_size);
      float squares = 0;
      for (int i = 0; i < kChannels; ++i) squares += input[i] * input[i];
      rstd = rsqrtf(__fdividef(sum_lanes(squares, lane_count), head_size) + op.eps);
      if (!kBackward && normalized) {
        const Channels partner_weight = slice.load_partners(op.norm_weight);
        for (int i = 0; i < kChannels; ++i) {
          y[i] *= rstd * weight[i];
          partners[i] *= rstd * partner_weight[i];
        }
      }
    }
    for (int i = 0; i < kChannels; ++i) {
      if (slice.first + i >= slice.rotary_dim) continue;
      y[i] = y[i] * cos[i] + partners[i] * (kBackward ? -sin[i] : sin[i]);
    }
    if constexpr (kNorm && kBackward) {
      float dot = 0;
      for (int i = 0; i < kChannels; ++i) dot += y[i] * weight[i] * input[i];
      const float slope = __fdividef(sum_lanes(dot, lane_count), head_size) * rstd * rstd;
      for (int i = 0; i < kChannels; ++i) {
        if (!normalized) continue;
        d_weight_sums[i] += y[i] * input[i] * rstd;
        y[i] = rstd * (y[i] * weight[i] - slope * input[i]);
      }
    }
    slice.store(out + offset, y);
  }
  if constexpr (kNorm && kBackward) {
    const Channels sums = sum_periodically<kThreadCount>(d_weight_sums, lane_count);
    for (int i = 0; i < kChannels; ++i) {
      const int channel = threadIdx.x * kChannels + i;
      if (channel < head_size) atomicAdd(d_weight + channel, sums[i]);
    }
  }
}

template <bool kBackward>
void launch_rope(const Rope& op, const void* source, const void* x, void* out, float* d_weight) {
  // The vector size must divide each of these.
  const int64_t sizes = op.head_size | (op.is_neox_style ? op.rotary_dim / 2 : op.rotary_dim);
  dispatch_vector<kChannels>(
      op.type, sizes, {source, x, out, op.cos_sin, op.norm_weight},
      [&]<typename T, int N>(T, Size<N>) {
        const bool norm = op.normalized_head_count > 0;
        const uint32_t lane_count = std::bit_ceil<uint32_t>(ceil_div(op.head_size, kChannels));
        const int64_t heads_per_token = op.width / op.head_size;
        // More iterations mean fewer atomic additions.
        const int64_t iteration_count = norm && kBackward ? 8 : 1;
        launch(norm ? rope_heads<T, N, true, kBackward> : rope_heads<T, N, false, kBackward>,
               {ceil_div(op.token_count * heads_per_token * lane_count,
                         iteration_count * kThreadCount),
                kThreadCount},
               op, static_cast<const T*>(source), static_cast<const T*>(x), static_cast<T*>(out),
               d_weight, lane_count, heads_per_token, iteration_count);
      });
}

}  // namespace

void CudaBackend::apply_rope(const Rope& op, const void* x, void* out) {
  launch_rope</*kBackward=*/false>(op, x, nullptr, out, nullptr);
}

void CudaBackend::apply_rope_backward(const Rope& op, const void* d_out, const void* x, void* d_x,
                                      float* d_norm_weight) {
  launch_rope</*kBackward=*/true>(op, d_out, x, d_x, d_norm_weight);
}

}  // namespace tandem::kernels::cuda
