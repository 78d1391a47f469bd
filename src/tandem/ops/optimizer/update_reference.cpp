#include "tandem/ops/optimizer/update_reference.h"

#include <ATen/ops/bucketize.h>
#include <ATen/ops/tensor.h>

#include <map>

namespace tandem::ops::reference {
namespace {

using kernels::kMomentBlockSize;

// Cached, since a copy to a GPU would block the host.
const Tensor& get_codebook(bool is_signed, c10::Device device) {
  static auto& codebooks = *new std::map<std::pair<bool, std::string>, Tensor>();
  Tensor& codebook = codebooks[{is_signed, device.str()}];
  if (!codebook.defined()) {
    codebook = at::tensor(at::ArrayRef<float>(kernels::make_moment_codebook(is_signed))).to(device);
  }
  return codebook;
}

// Calls `update` on the moment's float values, and returns the result before quantization.
template <class Update>
Tensor update_moment(const Moment& moment, bool is_signed, const Update& update) {
  if (!moment.scales.defined()) return update(moment.values);
  const Tensor& codebook = get_codebook(is_signed, moment.values.device());
  const int64_t size = moment.values.numel();
  const Tensor blocks = codebook.new_zeros({moment.scales.numel(), kMomentBlockSize});
  Tensor values = blocks.view(-1).slice(0, 0, size);
  values.copy_(codebook.index_select(0, moment.values.to(at::kInt)));
  blocks.mul_(moment.scales.unsqueeze(1));
  update(values);
  moment.scales.copy_(blocks.abs().amax(1));
  const Tensor normalized = blocks.div(moment.scales.unsqueeze(1)).nan_to_num_(0);
  const Tensor boundaries = codebook.slice(0, 1).add(codebook.slice(0, 0, -1)).div_(2);
  const Tensor indices = at::bucketize(normalized, boundaries, /*out_int32=*/true);
  moment.values.copy_(indices.view(-1).slice(0, 0, size).clamp_min_(is_signed ? 0 : 1));
  return values;
}

Norms compute_update_norms(const Weights& weights) {
  // By rows first, since converting the full tensor to float64 would copy it.
  const auto norm = [](const Tensor& x) { return x.norm(2, {1}).to(at::kDouble).norm(); };
  return {norm(weights.gradient), norm(weights.master)};
}

}  // namespace

Norms compute_adam_update(const Weights& weights, const Moment& first, const Moment& second,
                          const AdamUpdate& op) {
  const Tensor g = weights.gradient.view(-1).mul_(op.gradient_scale);
  const Tensor mean =
      update_moment(first, true, [&](const Tensor& m) { return m.lerp_(g, 1 - op.beta1); });
  const Tensor square = update_moment(second, false, [&](const Tensor& v) {
    return v.mul_(op.beta2).addcmul_(g, g, 1 - op.beta2);
  });
  g.copy_(square).div_(op.bias_correction2).sqrt_().add_(op.eps).reciprocal_().mul_(mean);
  weights.gradient.add_(weights.master, op.weight_decay);
  return compute_update_norms(weights);
}

Norms compute_factored_update(const Weights& weights, const Tensor& row_moment,
                              const Tensor& column_moment, const FactoredUpdate& op) {
  const Tensor& g = weights.gradient.mul_(op.gradient_scale);
  const Tensor squares = g.square().add_(op.eps);
  row_moment.mul_(op.beta).add_(squares.mean(1), 1 - op.beta);
  column_moment.mul_(op.beta).add_(squares.mean(0), 1 - op.beta);
  g.mul_(row_moment.div(row_moment.mean()).rsqrt_().unsqueeze(1)).mul_(column_moment.rsqrt());
  return compute_update_norms(weights);
}

Norms compute_momentum_update(const Weights& weights, const Moment& first,
                              const MomentumUpdate& op) {
  const Tensor g = weights.gradient.view(-1).mul_(op.gradient_scale);
  g.lerp_(update_moment(first, true, [&](const Tensor& m) { return m.lerp_(g, 1 - op.momentum); }),
          op.momentum);
  return compute_update_norms(weights);
}

void apply_update(const Weights& weights, const Tensor& decay_factor, const Tensor& step_size) {
  weights.master.mul_(decay_factor).sub_(weights.gradient.mul_(step_size));
  weights.compute.copy_(weights.master);
  weights.gradient.zero_();
}

}  // namespace tandem::ops::reference
