// Files of named tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>

#include "tandem/io/file.h"
#include "tandem/io/repository.h"

namespace tandem::checkpoint {

using TensorMap = std::map<std::string, at::Tensor>;

// The tensors that the readers return are on the CPU, may be read-only views of the mapped file,
// and keep it mapped while any of them exists.
TensorMap read_safetensors(const io::Path& path);

// A state dict from `torch.save`, in the zip or the legacy format, at the top level or as the
// `state_dict` or `model_state_dict` of a trainer's checkpoint. No pickled code is run.
TensorMap read_torch_file(const io::Path& path);

// A model's weights: safetensors if there are any, else `pytorch_model.bin`; in one file or
// sharded.
TensorMap read_weights(const io::Repository& repository);
bool has_weights(const io::Repository& repository);

// Writes and syncs a file that transformers accepts, copying at most one tensor at a time. The
// tensors may have any strides and device. Returns the file's io::Hash.
std::string write_safetensors(const io::Path& path, const TensorMap& tensors);

// A tensor that is computed only when it is written.
struct LazyTensor {
  static LazyTensor from_tensor(const at::Tensor& tensor) {
    return {tensor.sizes().vec(), tensor.scalar_type(), [tensor] { return tensor; }};
  }
  int64_t nbytes() const { return c10::multiply_integers(shape) * c10::elementSize(dtype); }

  std::vector<int64_t> shape;
  c10::ScalarType dtype;                // in the file
  std::function<at::Tensor()> compute;  // may return any dtype
};
using LazyTensorMap = std::map<std::string, LazyTensor>;

// Keeps one computed tensor in memory at a time, and converts it in chunks.
std::string write_safetensors(const io::Path& path, const LazyTensorMap& tensors);

// Views that split `tensor` along its first dimension into chunks of a few MiB.
std::vector<at::Tensor> split_into_chunks(const at::Tensor& tensor);

}  // namespace tandem::checkpoint
