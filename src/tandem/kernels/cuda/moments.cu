// The passes that update an optimizer's moments, and overwrite the gradient with the update.
#include "tandem/kernels/cuda/flat.cuh"

namespace tandem::kernels::cuda {
namespace {

// A block's chunk is one block of 8-bit moments.
constexpr int kSize = kMomentBlockSize / kFlatThreadCount, kCodeCount = 256;
using Values = Vector<kSize>;
static_assert(kCodeCount == kFlatThreadCount);

struct CodeTables {
  std::array<float, kCodeCount> unsigned_codes, signed_codes;
};
__device__ const CodeTables kCodeTables{make_moment_codebook(false), make_moment_codebook(true)};

// Reads and writes a moment as floats, in either storage format. All threads must call.
class MomentChunk {
 public:
  __device__ MomentChunk(Moment moment, int64_t size, bool is_signed)
      : moment_(moment), chunk_{size}, is_signed_(is_signed) {}

  __device__ Values load() const {
    if (moment_.scales == nullptr) return chunk_.load(static_cast<const float*>(moment_.values));
    __syncthreads();  // another moment's codes may still be in use
    get_codes()[threadIdx.x] =
        (is_signed_ ? kCodeTables.signed_codes : kCodeTables.unsigned_codes)[threadIdx.x];
    __syncthreads();
    Values x = chunk_.load(static_cast<const uint8_t*>(moment_.values));
    const float scale = moment_.scales[blockIdx.x];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      x[i] = chunk_.get_index(i) < chunk_.size ? get_codes()[static_cast<int>(x[i])] * scale : 0;
    }
    return x;
  }

  // Follows `load`, with no other moment's in between.
  __device__ void store(Values x) const {
    if (moment_.scales == nullptr) return chunk_.store(static_cast<float*>(moment_.values), x);
    float scale = 0;
    for (int i = 0; i < kSize; ++i) scale = fmaxf(scale, fabsf(x[i]));
    scale =
        reduce_block({scale, 0}, [](float2 a, float2 b) { return float2{fmaxf(a.x, b.x), 0}; }).x;
    if (threadIdx.x == 0) moment_.scales[blockIdx.x] = scale;
    const float inverse = scale > 0 ? 1 / scale : 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      x[i] = max(find_nearest_code(x[i] * inverse), is_signed_ ? 0 : 1);
    chunk_.store(static_cast<uint8_t*>(moment_.values), x);
  }

 private:
  __device__ static float* get_codes() { return get_shared<float[kCodeCount]>(); }

  __device__ static int find_nearest_code(float x) {
    const float* const codes = get_codes();
    int index = 0;
#pragma unroll
    for (int step = kCodeCount / 2; step > 0; step /= 2) {
      if (codes[index + step - 1] + codes[index + step] < 2 * x) index += step;
    }
    return index;
  }

  Moment moment_;
  Chunk<kSize> chunk_;
  bool is_signed_;
};

__device__ void store_update(const Weights& weights, const Values& update, const Values& master,
                             SquaredNorms* sums) {
  Chunk<kSize>{weights.size()}.store(weights.gradient, update);
  const float2 squares = sum_block(compute_squared_norm(update), compute_squared_norm(master));
  if (threadIdx.x != 0) return;
  atomicAdd(&sums->update, static_cast<double>(squares.x));
  atomicAdd(&sums->weights, static_cast<double>(squares.y));
}

// Scales the gradient `g`, and returns the first moment after its update.
__device__ Values update_first_moment(const Weights& weights, Moment first, Values& g,
                                      float gradient_scale, float rate) {
  const MomentChunk moment(first, weights.size(), /*is_signed=*/true);
  Values mean = moment.load();
  for (int i = 0; i < kSize; ++i) {
    g[i] *= gradient_scale;
    mean[i] += rate * (g[i] - mean[i]);
  }
  moment.store(mean);
  return mean;
}

__global__ void __launch_bounds__(kFlatThreadCount)
    adam_update_kernel(Weights weights, Moment first, Moment second, AdamUpdate op,
                       SquaredNorms* sums) {
  const Chunk<kSize> chunk{weights.size()};
  Values g = chunk.load(weights.gradient);
  const Values mean = update_first_moment(weights, first, g, op.gradient_scale, 1 - op.beta1);
  const MomentChunk moment(second, weights.size(), /*is_signed=*/false);
  Values square = moment.load();
  const float beta2 = op.beta2, rate = 1 - op.beta2;
  for (int i = 0; i < kSize; ++i) square[i] = beta2 * square[i] + rate * g[i] * g[i];
  moment.store(square);

  const Values master = chunk.load(weights.master);
  const float inverse_correction = rsqrtf(op.bias_correction2), eps = op.eps,
              decay = op.weight_decay;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    g[i] =
        chunk.get_index(i) < chunk.size
            ? __fdividef(mean[i], sqrtf(square[i]) * inverse_correction + eps) + decay * master[i]
            : 0;
  }
  store_update(weights, g, master, sums);
}

__global__ void __launch_bounds__(kFlatThreadCount)
    momentum_update_kernel(Weights weights, Moment first, MomentumUpdate op, SquaredNorms* sums) {
  const Chunk<kSize> chunk{weights.size()};
  Values g = chunk.load(weights.gradient);
  const Values mean = update_first_moment(weights, first, g, op.gradient_scale, 1 - op.momentum);
  const float momentum = op.momentum;
  for (int i = 0; i < kSize; ++i) g[i] += momentum * (mean[i] - g[i]);
  store_update(weights, g, chunk.load(weights.master), sums);
}

// Adafactor's sums of g^2 along rows and columns. A block handles a tile, a column per thread.
constexpr int kTileRows = 32;

__global__ void __launch_bounds__(kFlatThreadCount)
    add_factored_squares(Weights weights, float gradient_scale, float* row_sums, float* column_sums,
                         uint32_t column_block_count) {
  const int64_t column = int64_t{blockIdx.x % column_block_count} * kFlatThreadCount + threadIdx.x;
  const int64_t first_row = int64_t{blockIdx.x / column_block_count} * kTileRows;
  Vector<kTileRows> g;
#pragma unroll
  for (int r = 0; r < kTileRows; ++r) {
    if (first_row + r < weights.row_count && column < weights.column_count) {
      g[r] = weights.gradient[(first_row + r) * weights.column_count + column] * gradient_scale;
    }
  }
  if (column < weights.column_count) atomicAdd(column_sums + column, compute_squared_norm(g));
  const int lane = threadIdx.x % kWarpSize;
  float row_sum = 0;
#pragma unroll
  for (int r = 0; r < kTileRows; ++r) {
    const float sum = sum_lanes(g[r] * g[r]);
    if (lane == r) row_sum = sum;
  }
  if (first_row + lane < weights.row_count) atomicAdd(row_sums + first_row + lane, row_sum);
}

// Block 0 updates the row moment and block 1 the column moment. Each overwrites its sums with the
// scale factors of the update.
__global__ void __launch_bounds__(kFlatThreadCount)
    update_factored_moments(Weights weights, FactoredUpdate op, float* row_moment,
                            float* column_moment, float* row_sums, float* column_sums) {
  const bool by_row = blockIdx.x == 0;
  float* const moment = by_row ? row_moment : column_moment;
  float* const sums = by_row ? row_sums : column_sums;
  const int64_t size = by_row ? weights.row_count : weights.column_count;
  const float inverse_count = 1.0F / (by_row ? weights.column_count : weights.row_count);
  const float beta = op.beta, rate = 1 - op.beta, eps = op.eps;
  float total = 0;
  for (int64_t i = threadIdx.x; i < size; i += kFlatThreadCount) {
    total += moment[i] = beta * moment[i] + rate * (sums[i] * inverse_count + eps);
  }
  total = sum_block(total).x;
  const float scale = by_row ? sqrtf(total / size) : 1;
  for (int64_t i = threadIdx.x; i < size; i += kFlatThreadCount)
    sums[i] = scale * rsqrtf(moment[i]);
}

__global__ void __launch_bounds__(kFlatThreadCount)
    factored_update_kernel(Weights weights, float gradient_scale, const float* row_factors,
                           const float* column_factors, SquaredNorms* sums) {
  const Chunk<kSize> chunk{weights.size()};
  Values g = chunk.load(weights.gradient);
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const int64_t index = chunk.get_index(i), row = index / weights.column_count;
    if (index >= chunk.size) continue;
    g[i] = g[i] * gradient_scale * row_factors[row] *
           column_factors[index - row * weights.column_count];
  }
  store_update(weights, g, chunk.load(weights.master), sums);
}

}  // namespace

void CudaBackend::compute_adam_update(const Weights& weights, Moment first, Moment second,
                                      const AdamUpdate& op, SquaredNorms* sums) {
  fill_zero(sums, sizeof *sums, get_host().get_stream());
  launch(adam_update_kernel, Chunk<kSize>::make_grid(weights.size()), weights, first, second, op,
         sums);
}

void CudaBackend::compute_momentum_update(const Weights& weights, Moment first,
                                          const MomentumUpdate& op, SquaredNorms* sums) {
  fill_zero(sums, sizeof *sums, get_host().get_stream());
  launch(momentum_update_kernel, Chunk<kSize>::make_grid(weights.size()), weights, first, op, sums);
}

void CudaBackend::compute_factored_update(const Weights& weights, float* row_moment,
                                          float* column_moment, const FactoredUpdate& op,
                                          SquaredNorms* sums) {
  const int64_t bytes = (weights.row_count + weights.column_count) * sizeof(float);
  const std::shared_ptr<void> scratch = get_host().allocate(bytes);
  auto* const rows = static_cast<float*>(scratch.get());
  float* const columns = rows + weights.row_count;
  fill_zero(rows, bytes, get_host().get_stream());
  fill_zero(sums, sizeof *sums, get_host().get_stream());
  const int64_t column_block_count = ceil_div(weights.column_count, kFlatThreadCount);
  launch(add_factored_squares,
         {column_block_count * ceil_div(weights.row_count, kTileRows), kFlatThreadCount}, weights,
         op.gradient_scale, rows, columns, column_block_count);
  launch(update_factored_moments, {2, kFlatThreadCount}, weights, op, row_moment, column_moment,
         rows, columns);
  launch(factored_update_kernel, Chunk<kSize>::make_grid(weights.size()), weights,
         op.gradient_scale, rows, columns, sums);
}

}  // namespace tandem::kernels::cuda
