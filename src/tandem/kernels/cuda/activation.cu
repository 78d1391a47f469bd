// A block handles a range of rows and columns, one row per warp at a time. The two halves of a
// gated row count as two rows.
#include "tandem/kernels/cuda/reduce.cuh"

namespace tandem::kernels::cuda {
namespace {

constexpr int kVectorSize = 8, kWarpCount = 8, kThreadCount = kWarpCount * kWarpSize;

struct Activated {
  float value, derivative;
};

__device__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// x * gate(x), from the gate's value and derivative.
__device__ Activated gate_input(float x, float gate, float gate_derivative) {
  return {x * gate, gate + x * gate_derivative};
}

// Calls `function` with the activation as a callable, so that its loop has no branch on `kind`.
template <typename Function>
__device__ void dispatch_activation(ActivationKind kind, const Function& function) {
  if (kind == ActivationKind::kGeluTanh) {
    function([](float x) {
      // (1 + tanh(u)) / 2 = sigmoid(2 u)
      constexpr float kLinear = 1.5957691216F, kCubic = 0.044715F * kLinear;
      const float s = sigmoid(x * (kLinear + kCubic * x * x));
      return gate_input(x, s, s * (1 - s) * (kLinear + 3 * kCubic * x * x));
    });
  } else if (kind == ActivationKind::kSilu) {
    function([](float x) {
      const float s = sigmoid(x);
      return gate_input(x, s, s * (1 - s));
    });
  } else if (kind == ActivationKind::kGelu) {
    function([](float x) {
      return gate_input(x, 0.5F + 0.5F * erff(x * 0.7071067812F),
                        0.3989422804F * __expf(-0.5F * x * x));
    });
  } else if (kind == ActivationKind::kRelu) {
    function([](float x) { return gate_input(x, x > 0 ? 1 : 0, 0); });
  } else if (kind == ActivationKind::kTanh) {
    function([](float x) {
      const float y = tanhf(x);
      return Activated{y, 1 - y * y};
    });
  } else {
    function([](float x) { return Activated{x, 1}; });
  }
}

// `out` is the result, or with kBackward the optional gradient of x.
template <typename T, int N, int kHalves, bool kBackward>
__global__ void __launch_bounds__(kThreadCount)
    activate_rows(Activation op, const T* d_out, T* out, float* d_bias, uint32_t column_block_count,
                  int rows_per_block) {
  constexpr int kRowsInFlight = (kBackward ? 2 : 4) / kHalves;
  const int64_t lane = threadIdx.x % kWarpSize;
  const Columns<N> columns{(blockIdx.x % column_block_count * kWarpSize + lane) * N, op.width};
  const int64_t begin = int64_t{blockIdx.x / column_block_count} * rows_per_block;
  const int64_t end = std::min(begin + rows_per_block, op.token_count);
  Vector<N> bias[kHalves], sums[kHalves];
  for (int half = 0; half < kHalves; ++half) bias[half] = columns.load(op.bias, half);

  for (int64_t first = begin + threadIdx.x / kWarpSize * kRowsInFlight; first < end;
       first += kWarpCount * kRowsInFlight) {
    Packed<T, N> inputs[kRowsInFlight][kHalves], gradients[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      const int64_t row = std::min(first + r, end - 1);
      for (int half = 0; half < kHalves; ++half) {
        inputs[r][half] = columns.load_packed(static_cast<const T*>(op.x), kHalves * row + half);
      }
      if (kBackward) gradients[r] = columns.load_packed(d_out, row);
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      const int64_t row = first + r;
      if (row >= end) break;
      Vector<N> x[kHalves], d = gradients[r].unpack();
      for (int half = 0; half < kHalves; ++half) x[half] = inputs[r][half].unpack();
      if (kBackward) columns.apply_dropout(op.dropout, row, d);
      dispatch_activation(op.kind, [&](auto activate) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const Activated f = activate(x[0][i] + bias[0][i]);
          const float factor = kHalves == 2 ? x[kHalves - 1][i] + bias[kHalves - 1][i] : 1;
          if (kBackward) x[kHalves - 1][i] = d[i] * f.value;
          x[0][i] = factor * (kBackward ? d[i] * f.derivative : f.value);
        }
      });
      if (!kBackward) {
        columns.apply_dropout(op.dropout, row, x[0]);
        columns.store(out, row, x[0]);
      }
      for (int half = 0; kBackward && half < kHalves; ++half) {
        columns.store(out, kHalves * row + half, x[half]);
        for (int i = 0; i < N; ++i) sums[half][i] += x[half][i];
      }
    }
  }
  if (!kBackward || d_bias == nullptr) return;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Vector<N> total = sum_periodically<kThreadCount>(sums[half], kWarpSize);
    if (threadIdx.x < kWarpSize) columns.add_atomically(d_bias, half, total);
  }
}

template <bool kBackward>
void launch_activation(const Activation& op, const void* d_out, void* out, float* d_bias) {
  dispatch_vector<kVectorSize>(
      op.type, op.width, {op.x, op.bias, d_out, out, d_bias}, [&]<typename T, int N>(T, Size<N>) {
        // More rows per block mean fewer atomic additions, while there are enough blocks.
        constexpr int64_t kMinRows = 32, kMaxRows = 128, kBlocksPerMultiprocessor = 16;
        const int64_t column_block_count = ceil_div(op.width, kWarpSize * N);
        const int64_t block_count =
            kBlocksPerMultiprocessor * get_properties().multiprocessor_count;
        const int64_t rows =
            std::clamp(op.token_count * column_block_count / block_count / kMinRows * kMinRows,
                       kMinRows, d_bias != nullptr ? kMaxRows : kMinRows);
        launch(op.gated ? activate_rows<T, N, 2, kBackward> : activate_rows<T, N, 1, kBackward>,
               {column_block_count * ceil_div(op.token_count, rows), kThreadCount}, op,
               static_cast<const T*>(d_out), static_cast<T*>(out), d_bias, column_block_count,
               rows);
      });
}

}  // namespace

void CudaBackend::activation(const Activation& op, void* out) {
  launch_activation</*kBackward=*/false>(op, nullptr, out, nullptr);
}

void CudaBackend::activation_backward(const Activation& op, const void* d_out, void* d_x,
                                      float* d_bias) {
  launch_activation</*kBackward=*/true>(op, d_out, d_x, d_bias);
}

void CudaBackend::add_column_sums(Type type, int64_t rows, int64_t width, const void* x,
                                  float* sums) {
  activation_backward({type, rows, width, ActivationKind::kIdentity}, x, nullptr, sums);
}

}  // namespace tandem::kernels::cuda
