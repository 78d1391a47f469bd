// A block handles a row at a time, and each thread keeps its columns of the row in registers. A row
// that is wider than one such tile is read again, from the cache, for each reduction.
#include "tandem/kernels/cuda/reduce.cuh"

namespace tandem::kernels::cuda {
namespace {

constexpr int kVectorSize = 4, kParts = 2, kMaxThreadCount = 640;

template <int N>
__device__ Columns<N> get_columns(int tile, int part, int64_t width) {
  return {((tile * kParts + part) * blockDim.x + threadIdx.x) * N, width};
}

// The tiled variant would spill registers if the compiler targeted several blocks per
// multiprocessor.
template <typename T, int N, bool kTiled>
__global__ void __launch_bounds__(kMaxThreadCount, kTiled ? 1 : 0)
    norm_forward(Norm op, NormForward io, int tiles) {
  const int tile_count = kTiled ? tiles : 1;
  const int64_t row = blockIdx.x;
  Vector<N> x[kParts];
  float total = 0;
  for (int tile = 0; tile < tile_count; ++tile) {
    Packed<T, N> sublayer_outputs[kParts];
    for (int p = 0; p < kParts; ++p) {
      const auto columns = get_columns<N>(tile, p, op.width);
      x[p] = columns.load(io.residual, row);
      sublayer_outputs[p] = columns.load_packed(static_cast<const T*>(io.sublayer_output), row);
    }
    for (int p = 0; p < kParts; ++p) {
      if (io.sublayer_output != nullptr) {
        const auto columns = get_columns<N>(tile, p, op.width);
        const Vector<N> bias = columns.load(io.sublayer_bias);
        Vector<N> sublayer_output = sublayer_outputs[p].unpack();
        for (int i = 0; i < N; ++i) sublayer_output[i] += bias[i];
        columns.apply_dropout(op.dropout, row, sublayer_output);
        for (int i = 0; i < N; ++i) x[p][i] += sublayer_output[i];
        columns.store(io.sum, row, x[p]);
      }
      for (int i = 0; i < N; ++i) total += x[p][i];
    }
  }
  const auto for_each_part = [&](auto visit) {
    for (int tile = 0; tile < tile_count; ++tile) {
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        const auto columns = get_columns<N>(tile, p, op.width);
        if (kTiled) x[p] = columns.load(io.sublayer_output != nullptr ? io.sum : io.residual, row);
        if (columns.is_inside()) visit(columns, x[p]);
      }
    }
  };

  const float width = op.width;
  const float mean = op.subtract_mean ? sum_block(total).x / width : 0;
  float squares = 0;
  for_each_part([&](Columns<N>, const Vector<N>& sum) {
    for (int i = 0; i < N; ++i) squares += (sum[i] - mean) * (sum[i] - mean);
  });
  squares = sum_block(squares).x;
  const float rstd =
      op.use_l2_norm ? __fdividef(1, sqrtf(squares) + op.eps) : rsqrtf(squares / width + op.eps);
  for_each_part([&](Columns<N> columns, Vector<N> y) {
    const Vector<N> weight = columns.load(op.weight), bias = columns.load(io.bias);
    for (int i = 0; i < N; ++i) y[i] = (y[i] - mean) * rstd * weight[i] + bias[i];
    columns.store(static_cast<T*>(io.out), row, y);
    columns.store(io.fp32_out, row, y);
  });
  if (threadIdx.x == 0) {
    io.mean[row] = mean;
    io.rstd[row] = rstd;
  }
}

// A block handles many rows, so that the parameter gradients are mostly summed in registers.
template <typename T, int N, bool kTiled>
__global__ void __launch_bounds__(kMaxThreadCount)
    norm_backward_rows(Norm op, NormBackward io, int tiles, int64_t rows_per_block) {
  const int tile_count = kTiled ? tiles : 1;
  Vector<N> d_weight[kParts], d_bias[kParts], d_sublayer_bias[kParts];
  const auto flush_gradients = [&](int tile) {
#pragma unroll
    for (int p = 0; p < kParts; ++p) {
      const auto columns = get_columns<N>(tile, p, op.width);
      columns.add_atomically(io.d_weight, 0, d_weight[p]);
      columns.add_atomically(io.d_bias, 0, d_bias[p]);
      columns.add_atomically(io.d_sublayer_bias, 0, d_sublayer_bias[p]);
      d_weight[p] = d_bias[p] = d_sublayer_bias[p] = {};
    }
  };

  const float inverse_width = 1.0F / op.width;
  const int64_t begin = blockIdx.x * rows_per_block;
  for (int64_t row = begin; row < std::min(begin + rows_per_block, op.token_count); ++row) {
    const float mean = io.mean[row], rstd = io.rstd[row];
    // `d_downstream` is the gradient from later uses of the sum, or of the float32 output.
    Vector<N> normalized[kParts], d_y[kParts], d_downstream[kParts];
    const auto load_tile = [&](int tile) {
      Packed<T, N> d_out[kParts];
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        const auto columns = get_columns<N>(tile, p, op.width);
        normalized[p] = columns.load(io.sum, row);
        d_out[p] = columns.load_packed(static_cast<const T*>(io.d_out), row);
        d_downstream[p] = columns.load(op.fp32_output ? io.d_fp32_out : io.d_sum, row);
      }
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        d_y[p] = d_out[p].unpack();
        for (int i = 0; i < N; ++i) {
          normalized[p][i] = (normalized[p][i] - mean) * rstd;
          if (op.fp32_output) d_y[p][i] += d_downstream[p][i];
        }
      }
    };

    float plain = 0, weighted = 0;
    for (int tile = 0; tile < tile_count; ++tile) {
      load_tile(tile);
      for (int p = 0; p < kParts; ++p) {
        const Vector<N> weight = get_columns<N>(tile, p, op.width).load(op.weight);
        for (int i = 0; i < N; ++i) {
          plain += d_y[p][i] * weight[i];
          weighted += d_y[p][i] * weight[i] * normalized[p][i];
        }
      }
    }
    const float2 sums = sum_block(plain, weighted);
    const float shift = op.subtract_mean ? sums.x * inverse_width : 0;
    // With `use_l2_norm`, the L2 norm of `normalized` is 1 - eps * rstd.
    const float slope =
        sums.y * (op.use_l2_norm ? __fdividef(1, fmaxf(1 - op.eps * rstd, 1e-6F)) : inverse_width);

    for (int tile = 0; tile < tile_count; ++tile) {
      if (kTiled) load_tile(tile);
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        const auto columns = get_columns<N>(tile, p, op.width);
        const Vector<N> weight = columns.load(op.weight);
        Vector<N> d_x;
        for (int i = 0; i < N; ++i) {
          d_weight[p][i] += d_y[p][i] * normalized[p][i];
          d_bias[p][i] += d_y[p][i];
          d_x[i] = rstd * (d_y[p][i] * weight[i] - shift - slope * normalized[p][i]) +
                   (op.fp32_output ? 0 : d_downstream[p][i]);
        }
        columns.store(io.d_residual, row, d_x);
        if (io.d_sublayer_output == nullptr) continue;
        columns.apply_dropout(op.dropout, row, d_x);
        columns.store(static_cast<T*>(io.d_sublayer_output), row, d_x);
        for (int i = 0; i < N; ++i) d_sublayer_bias[p][i] += d_x[i];
      }
      if (kTiled) flush_gradients(tile);
    }
  }
  if (!kTiled) flush_gradients(0);
}

struct Tiling {
  Tiling(int64_t width, int vector_size)
      : tile_count(ceil_div(width, kMaxThreadCount * kParts * vector_size)),
        thread_count(round_up(ceil_div(width, tile_count * kParts * vector_size), kWarpSize)) {}

  int64_t tile_count, thread_count;
};

}  // namespace

void CudaBackend::norm(const Norm& op, const NormForward& io) {
  dispatch_vector<kVectorSize>(
      op.type, op.width,
      {op.weight, io.residual, io.sublayer_output, io.sublayer_bias, io.bias, io.sum, io.out,
       io.fp32_out},
      [&]<typename T, int N>(T, Size<N>) {
        const auto [tile_count, thread_count] = Tiling(op.width, N);
        launch(tile_count > 1 ? norm_forward<T, N, true> : norm_forward<T, N, false>,
               {op.token_count, thread_count}, op, io, tile_count);
      });
}

void CudaBackend::norm_backward(const Norm& op, const NormBackward& io) {
  dispatch_vector<kVectorSize>(
      op.type, op.width,
      {op.weight, io.d_out, io.d_sum, io.sum, io.d_residual, io.d_sublayer_output, io.d_weight,
       io.d_bias, io.d_sublayer_bias, io.d_fp32_out},
      [&]<typename T, int N>(T, Size<N>) {
        constexpr int64_t kMinRows = 4;
        const auto [tile_count, thread_count] = Tiling(op.width, N);
        const auto kernel =
            tile_count > 1 ? norm_backward_rows<T, N, true> : norm_backward_rows<T, N, false>;
        const int64_t rows = std::max(
            kMinRows, ceil_div(op.token_count, count_resident_blocks(kernel, thread_count)));
        launch(kernel, {ceil_div(op.token_count, rows), thread_count}, op, io, tile_count, rows);
      });
}

}  // namespace tandem::kernels::cuda
