#include "tandem/ops/token_shift.h"

#include "tandem/ops/autograd.h"

namespace tandem::ops {
namespace {

std::vector<int32_t> invert_indices(const std::vector<int32_t>& sources, int64_t size) {
  std::vector<int32_t> inverted(size, -1);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] >= 0) inverted[sources[i]] = i;
  }
  return inverted;
}

}  // namespace

TokenShift::Gather::Gather(const std::vector<int32_t>& source_indices, c10::Device device)
    : sources(upload(source_indices, device).clamp_min(0)) {
  std::vector<int32_t> host_zero_indices;
  for (size_t i = 0; i < source_indices.size(); ++i) {
    if (source_indices[i] < 0) host_zero_indices.push_back(i);
  }
  zero_indices = upload(host_zero_indices, device).to(at::kLong);
}

Tensor TokenShift::Gather::apply(const Tensor& x, int64_t parts_per_token) const {
  const int64_t width = x.size(1);
  const Tensor gathered =
      x.detach().reshape({-1, width / parts_per_token}).index_select(0, sources);
  return gathered.index_fill_(0, zero_indices, 0).view({-1, width});
}

TokenShift::TokenShift(const std::vector<int32_t>& sources, int64_t input_part_count,
                       int64_t parts_per_token, c10::Device device)
    : parts_per_token_(parts_per_token),
      forward_(sources, device),
      backward_(invert_indices(sources, input_part_count), device) {}

// The backward pass is also a gather, which is much faster than ATen's scatter-add.
Tensor TokenShift::operator()(const Tensor& x) const {
  return make_autograd_node(
      {x}, {forward_.apply(x, parts_per_token_)}, {},
      [*this](const Tensors& d) { return Tensors{backward_.apply(d[0], parts_per_token_)}; })[0];
}

}  // namespace tandem::ops
