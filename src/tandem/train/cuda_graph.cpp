#include "tandem/train/cuda_graph.h"

#include <spdlog/spdlog.h>

#include "tandem/runtime/device.h"
#include "tandem/runtime/gpu.h"

namespace tandem::train {
namespace {

using at::Tensor;

constexpr int64_t kMaxGraphCount = 32;
constexpr size_t kMaxShapeCount = 4096;

// The tensors and sizes of a batch that a pass can read.
struct BatchContents {
  explicit BatchContents(const models::Batch& batch) {
    add_layout(batch.rows);
    add_tensors({batch.ids, batch.targets.ids, batch.targets.weight, batch.target_indices,
                 batch.last_target_indices, batch.type_ids});
    shape.insert(shape.end(), {batch.source.has_value(), batch.cross_attention_layout.has_value(),
                               batch.labels.has_value()});
    if (batch.source) {
      add_layout(batch.source->layout);
      add_tensors({batch.source->ids});
    }
    if (batch.cross_attention_layout) add_layout(*batch.cross_attention_layout);
    if (batch.labels)
      add_tensors(
          {batch.labels->token_indices, batch.labels->values.ids, batch.labels->values.weight});
  }

  void add_tensors(std::initializer_list<Tensor> new_tensors) {
    for (const Tensor& tensor : new_tensors) {
      shape.push_back(tensor.defined() ? tensor.numel() : -1);
      if (tensor.defined()) tensors.push_back(tensor);
    }
  }

  void add_layout(const ops::VarlenLayout& layout) {
    add_tensors({layout.positions, layout.token_keys, layout.cu_seqlens_q, layout.cu_seqlens_k,
                 layout.key_lengths, layout.prefix_lengths});
    shape.insert(shape.end(), {layout.max_query_length, layout.max_key_length,
                               layout.has_contiguous_keys, layout.is_square});
  }

  std::vector<Tensor> tensors;
  std::vector<int64_t> shape;
};

}  // namespace

Tensor CudaGraphRunner::run(const models::Batch& batch, int64_t variant,
                            const ForwardBackward& forward_backward) {
  BatchContents contents(batch);
  contents.shape.push_back(variant);
  if (entries_.size() >= kMaxShapeCount && !entries_.contains(contents.shape))
    return forward_backward(batch);
  Entry& entry = entries_[contents.shape];

  if (entry.batch) {
    const std::vector<Tensor> inputs = BatchContents(*entry.batch).tensors;
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i].copy_(contents.tensors[i]);
  } else {
    // Eager passes, such as validation, need their own memory in addition to the graphs'.
    const c10::Device device = batch.ids.device();
    if (!entry.is_capturable || capture_count_ == kMaxGraphCount ||
        runtime::get_peak_bytes(device) > runtime::get_available_bytes(device)) {
      const int64_t host_inputs = runtime::host_input_count;
      Tensor result = forward_backward(batch);
      entry.is_capturable = runtime::host_input_count == host_inputs;
      return result;
    }
    entry.launch =
        runtime::get_gpu().capture_graph([&] { entry.result = forward_backward(batch); });
    entry.batch = batch;
    if (++capture_count_ == 1) spdlog::info("micro-batches now replay a CUDA graph");
  }
  ++replay_count_;
  entry.launch();
  return entry.result;
}

}  // namespace tandem::train
