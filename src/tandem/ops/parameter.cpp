#include "tandem/ops/parameter.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <numbers>
#include <random>

#include "tandem/core/error.h"
#include "tandem/core/integers.h"
#include "tandem/io/remote.h"

namespace tandem::ops {
namespace {

// In elements. It starts every view on a 256-byte boundary, which cuBLAS assumes.
constexpr int64_t kAlignment = 128;

// Box-Muller: pair i contains values 2i and 2i + 1.
std::array<float, 2> sample_normal_pair(int64_t pair, const ParameterSpec& spec, RandomKey key) {
  const float mean = spec.init_mean, init_std = spec.init_std;
  const float limit = spec.truncated ? 2 * init_std : INFINITY;
  for (;; key = key / "again") {
    const uint64_t bits = key.bits(pair);
    const float uniform = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
    const float angle_fraction = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
    const float radius = init_std * std::sqrt(-2 * std::log(uniform));
    const float angle = 2 * std::numbers::pi_v<float> * angle_fraction;
    const float first = radius * std::cos(angle), second = radius * std::sin(angle);
    if (std::abs(first) <= limit && std::abs(second) <= limit) return {mean + first, mean + second};
  }
}

// Writes the initial values of the full tensor at `indices`.
void fill_normal(float* values, Range indices, const ParameterSpec& spec, RandomKey key) {
  for (int64_t i = indices.begin / 2 * 2; i < indices.end; i += 2) {
    const auto [first, second] = sample_normal_pair(i / 2, spec, key);
    if (i >= indices.begin) values[i - indices.begin] = first;
    if (i + 1 < indices.end) values[i + 1 - indices.begin] = second;
  }
}

int get_shard_axis(const ParameterSpec& spec) {
  return spec.shard_spec.axis == ShardSpec::kColumns ? 1 : 0;
}

int64_t count_shard_units(const ParameterSpec& spec) {
  return spec.shape[get_shard_axis(spec)] / spec.shard_spec.block_count /
         spec.shard_spec.granularity;
}

// Returns a copy that is mapped from an unlinked file in the cache directory. It uses memory only
// while it is read.
Tensor spill_to_disk(const Tensor& values) {
  const io::Path path = io::get_cache_directory("frozen") /
                        std::format("{:x}-{:x}", std::random_device()(), ::getpid());
  const std::unique_ptr<const io::Path, void (*)(const io::Path*)> unlink(
      &path, [](const io::Path* file) { ::unlink(file->c_str()); });
  io::File::create(path).write(
      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  const auto file = std::make_shared<io::MappedFile>(path);
  return at::from_blob(
      const_cast<char*>(file->bytes().data()), values.sizes(), [file](void*) {}, values.options());
}

}  // namespace

int64_t Parameter::full_numel() const { return c10::multiply_integers(spec_.shape); }

const distributed::ProcessGroup& Parameter::group() const { return owner_->group(); }

Range Parameter::get_shard_range(int rank) const {
  const auto [begin, end] =
      is_tensor_parallel()
          ? distributed::partition_range(count_shard_units(spec_), rank, group().size())
          : Range{0, count_shard_units(spec_)};
  return {begin * spec_.shard_spec.granularity, end * spec_.shard_spec.granularity};
}

Tensor Parameter::get_shard(const Tensor& full_tensor, int rank) const {
  if (!is_tensor_parallel()) return full_tensor;
  const Tensor blocks =
      spec_.shard_spec.axis == ShardSpec::kColumns
          ? full_tensor
          : full_tensor.unflatten(0, {-1, spec_.shape[0] / spec_.shard_spec.block_count});
  return blocks.slice(1, get_shard_range(rank).begin, get_shard_range(rank).end);
}

std::vector<int64_t> Parameter::shape() const {
  std::vector<int64_t> local_shape = spec_.shape;
  local_shape[get_shard_axis(spec_)] = spec_.shard_spec.block_count * get_shard_range().size();
  return local_shape;
}

int64_t Parameter::size() const { return c10::multiply_integers(shape()); }

int64_t Parameter::get_padded_row_count() const { return round_up(shape()[0], spec_.row_multiple); }

Tensor Parameter::view(const Tensor& flat) const {
  return flat.narrow(0, offset_, size()).view(shape());
}

void Parameter::write(const std::function<void(const Tensor&)>& fill) {
  const Tensor input = has_master() && master_.is_cpu() ? master_ : at::empty(shape());
  fill(input);
  if (has_master()) master_.copy_(input);
  compute_.copy_(input);
  unrounded_ =
      has_master() || !owner_->gradient().defined() || compute_.to(input.options()).equal(input)
          ? Tensor()
          : spill_to_disk(input);
}

void Parameter::initialize(RandomKey key) {
  write([&](const Tensor& values) { fill_initial_values(key, values); });
}

void Parameter::fill_initial_values(RandomKey key, const Tensor& values) const {
  const int64_t row_count = values.size(0), column_count = values.numel() / row_count;
  const int64_t full_column_count = full_numel() / spec_.shape[0];
  const bool by_rows = get_shard_axis(spec_) == 0;
  const Range local_range = get_shard_range();
  const RandomKey parameter_key = key / name_;
  auto* data = values.data_ptr<float>();
#pragma omp parallel for
  for (int64_t row = 0; row < row_count; ++row) {
    const int64_t block_start =
        row / local_range.size() * (spec_.shape[0] / spec_.shard_spec.block_count);
    const int64_t first =
        by_rows ? (block_start + local_range.begin + row % local_range.size()) * full_column_count
                : row * full_column_count + local_range.begin;
    fill_normal(data + row * column_count, {first, first + column_count}, spec_, parameter_key);
  }
  if (spec_.first_part_init_scale != 1)
    values.chunk(spec_.fused_count)[0].mul_(spec_.first_part_init_scale);
}

void Parameter::release() {
  if (--pending_use_count_ == 0 && !frozen_ && owner_->on_gradient_ready)
    owner_->on_gradient_ready(*this);
}

Parameter& Parameters::declare(std::string name, ParameterSpec spec) {
  return parameters_.emplace_back(*this, std::move(name), std::move(spec));
}

void Parameters::freeze(Parameter& parameter) {
  if (std::exchange(parameter.frozen_, true)) return;
  frozen_.splice(frozen_.end(), parameters_,
                 std::ranges::find(parameters_, &parameter, [](Parameter& p) { return &p; }));
}

std::vector<Parameter*> Parameters::get_all() {
  std::vector<Parameter*> result;
  for (auto* list : {&parameters_, &frozen_}) {
    for (Parameter& parameter : *list) result.push_back(&parameter);
  }
  return result;
}

void Parameters::shard(const distributed::ProcessGroup& group) {
  for (const Parameter* parameter : get_all()) {
    const ParameterSpec& spec = parameter->spec();
    if (spec.shard_spec.axis == ShardSpec::kNone || count_shard_units(spec) >= group.size())
      continue;
    throw UserError("parallel.tensor is {}, but {} has only {} {} to shard; lower it", group.size(),
                    parameter->name(), count_shard_units(spec),
                    spec.shard_spec.granularity > 1 ? "heads" : "rows or columns");
  }
  group_ = group;
}

void Parameters::allocate(const runtime::DeviceConfig& device_config, bool gradients) {
  int64_t size = 0;
  for (const bool decay : {true, false}) {
    for (Parameter& parameter : parameters_) {
      if (parameter.spec_.decay != decay) continue;
      parameter.offset_ = size;
      size += round_up(parameter.get_padded_size(), kAlignment);
    }
    if (decay) decayed_size_ = size;
  }
  const auto allocate_buffer = [&](int64_t count, c10::ScalarType type) {
    return at::zeros({count}, at::device(device_config.device).dtype(type));
  };
  master_ = allocate_buffer(size, at::kFloat);
  compute_ = device_config.get_dtype() == at::kFloat
                 ? master_
                 : allocate_buffer(size, device_config.get_dtype());
  if (gradients) gradient_ = allocate_buffer(size, at::kFloat);
  for (Parameter* parameter : get_all()) {
    // An adapter's GEMMs are too small to benefit from int8.
    parameter->int8_ =
        device_config.precision == runtime::Precision::kInt8 && !parameter->is_adapter;
  }
  for (Parameter& parameter : frozen_) {
    const auto allocate_view = [&](c10::ScalarType type) {
      return parameter.view(allocate_buffer(parameter.get_padded_size(), type));
    };
    parameter.compute_ = allocate_view(device_config.get_dtype());
    if (parameter.spec_.shape.size() > 1 && !parameter.spec_.read_in_float32) continue;
    parameter.master_ = allocate_view(at::kFloat);
    parameter.gradient_ = allocate_view(at::kFloat);
  }
  for (Parameter& parameter : parameters_) {
    parameter.master_ = parameter.view(master_);
    parameter.compute_ = parameter.view(compute_);
    if (gradients) parameter.gradient_ = parameter.view(gradient_);
  }
}

void Parameters::initialize(RandomKey key) {
  for (Parameter* parameter : get_all()) parameter->initialize(key);
}

void Parameters::refresh_compute() { compute_.copy_(master_); }

int64_t Parameters::count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += parameter.full_numel();
  return count;
}

int64_t Parameters::frozen_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : frozen_) count += parameter.full_numel();
  return count;
}

int64_t Parameters::local_parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += parameter.size();
  return count;
}

}  // namespace tandem::ops
