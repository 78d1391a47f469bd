// The gradient norm, and the passes that write the weights.
#include "tandem/kernels/cuda/flat.cuh"

namespace tandem::kernels::cuda {
namespace {

constexpr int kUpdateSize = 4, kSumSize = 32;

__global__ void __launch_bounds__(kFlatThreadCount)
    add_squares(const float* values, int64_t size, double* sum) {
  const float squares = sum_block(compute_squared_norm(Chunk<kSumSize>{size}.load(values))).x;
  if (threadIdx.x == 0) atomicAdd(sum, static_cast<double>(squares));
}

template <typename T>
__global__ void __launch_bounds__(kFlatThreadCount) adamw_update(AdamW op) {
  const Chunk<kUpdateSize> chunk{op.size};
  auto weight = chunk.load(op.master), first = chunk.load(op.first_moment),
       second = chunk.load(op.second_moment);
  const auto gradient = chunk.load(op.gradient);
  const float step = op.lr / op.bias_correction1, inverse_correction = rsqrtf(op.bias_correction2);
  for (int i = 0; i < kUpdateSize; ++i) {
    const float g = gradient[i] * op.gradient_scale;
    first[i] += op.one_minus_beta1 * (g - first[i]);
    second[i] = op.beta2 * second[i] + op.one_minus_beta2 * g * g;
    weight[i] = weight[i] * (1 - op.lr * op.weight_decay) -
                step * first[i] / (sqrtf(second[i]) * inverse_correction + op.eps);
  }
  chunk.store(op.master, weight);
  chunk.store(static_cast<T*>(op.compute), weight);
  chunk.store(op.first_moment, first);
  chunk.store(op.second_moment, second);
  chunk.store(op.gradient, {});
}

template <typename T>
__global__ void __launch_bounds__(kFlatThreadCount)
    apply_update_kernel(Weights weights, DeviceScalar decay_factor, DeviceScalar step_size) {
  const Chunk<kUpdateSize> chunk{weights.size()};
  auto weight = chunk.load(weights.master);
  const auto update = chunk.load(weights.gradient);
  const float decay = decay_factor.get(), rate = step_size.get();
  for (int i = 0; i < kUpdateSize; ++i) weight[i] = decay * weight[i] - rate * update[i];
  chunk.store(weights.master, weight);
  chunk.store(static_cast<T*>(weights.compute), weight);
  chunk.store(weights.gradient, {});
}

}  // namespace

void CudaBackend::sum_squares(const float* values, int64_t size, double* sum) {
  fill_zero(sum, sizeof *sum, get_host().get_stream());
  launch(add_squares, Chunk<kSumSize>::make_grid(size), values, size, sum);
}

void CudaBackend::adamw(const AdamW& op) {
  dispatch_type(op.type, [&]<typename T>(T) {
    launch(adamw_update<T>, Chunk<kUpdateSize>::make_grid(op.size), op);
  });
}

void CudaBackend::apply_update(const Weights& weights, DeviceScalar decay_factor,
                               DeviceScalar step_size) {
  dispatch_type(weights.type, [&]<typename T>(T) {
    launch(apply_update_kernel<T>, Chunk<kUpdateSize>::make_grid(weights.size()), weights,
           decay_factor, step_size);
  });
}

}  // namespace tandem::kernels::cuda
