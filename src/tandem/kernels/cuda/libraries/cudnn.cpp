#include "tandem/kernels/cuda/libraries/cudnn.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <map>
#include <memory>
#include <stdexcept>

namespace tandem::kernels::cuda::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using TensorPointer = std::shared_ptr<fe::graph::Tensor_attributes>;

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuDNN: ") + cudnnGetErrorString(status));
}

cudnnHandle_t get_handle() {
  static const cudnnHandle_t handle = [] {
    cudnnHandle_t created = nullptr;
    check(cudnnCreate(&created));
    return created;
  }();
  return handle;
}

class GraphBuilder {
 public:
  explicit GraphBuilder(const AttentionShape& shape) : shape_(shape) {
    graph_
        ->set_io_data_type(shape.type == Type::kBFloat16 ? fe::DataType_t::BFLOAT16
                                                         : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  // Returns null if no engine supports the graph.
  std::unique_ptr<Graph> build(Pass pass) && {
    const TensorPointer q = as_query(add_tensor(), kQuery), k = as_key(add_tensor(), kKey),
                        v = as_key(add_tensor(), kValue);
    if (pass == Pass::kForward) {
      const auto [out, statistics] =
          graph_->sdpa(q, k, v, configure(fe::graph::SDPA_attributes().set_generate_stats(true)));
      as_output(out, kOutput)->set_output(true);
      as_statistics(statistics)->set_output(true);
    } else {
      auto options = configure(fe::graph::SDPA_backward_attributes());
      options.set_max_total_seq_len_q(shape_.max_query_count)
          .set_max_total_seq_len_kv(shape_.max_key_count);
      if (shape_.bias_gradient) options.set_dbias(as_bias(add_tensor(), kBiasGradient));
      const auto [d_q, d_k, d_v] = graph_->sdpa_backward(q, k, v, as_output(add_tensor(), kOutput),
                                                         as_output(add_tensor(), kOutputGradient),
                                                         as_statistics(add_tensor()), options);
      as_query(d_q, kQueryGradient)->set_output(true);
      as_key(d_k, kKeyGradient)->set_output(true);
      as_key(d_v, kValueGradient)->set_output(true);
    }
    return graph_->build(get_handle(), {fe::HeurMode_t::A}).is_good() ? std::move(graph_) : nullptr;
  }

 private:
  TensorPointer add_tensor() { return graph_->tensor(fe::graph::Tensor_attributes()); }

  TensorPointer get_vector(Array array, int64_t size, fe::DataType_t type) {
    TensorPointer& vector = vectors_.at(array);
    if (vector == nullptr) {
      vector = add_tensor();
      vector->set_uid(array).set_dim({size, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type);
    }
    return vector;
  }

  // [tokens, heads, size], with `stride` elements per token.
  TensorPointer set_layout(TensorPointer tensor, Array array, int64_t heads, int64_t length,
                           int64_t size, int64_t stride, Array offsets) {
    tensor->set_uid(array)
        .set_dim({shape_.slot_count, heads, length, size})
        .set_stride({length * stride, size, stride, 1})
        .set_ragged_offset(get_vector(offsets, shape_.slot_count + 1, fe::DataType_t::INT64));
    return tensor;
  }
  TensorPointer as_query(TensorPointer tensor, Array array) {
    return set_layout(std::move(tensor), array, shape_.heads, shape_.max_query_length,
                      shape_.head_size, shape_.query_stride, kQueryOffsets);
  }
  TensorPointer as_key(TensorPointer tensor, Array array) {
    return set_layout(std::move(tensor), array, shape_.key_heads, shape_.max_key_length,
                      shape_.head_size, shape_.key_stride, kKeyOffsets);
  }
  TensorPointer as_output(TensorPointer tensor, Array array) {
    return set_layout(std::move(tensor), array, shape_.heads, shape_.max_query_length,
                      shape_.head_size, shape_.heads * shape_.head_size, kOutputOffsets);
  }
  TensorPointer as_statistics(TensorPointer tensor) {
    const int64_t heads = shape_.heads, length = shape_.max_query_length;
    tensor->set_data_type(fe::DataType_t::FLOAT);
    if (shape_.ragged_statistics) {
      return set_layout(std::move(tensor), kStatistics, heads, length, 1, heads,
                        kStatisticsOffsets);
    }
    tensor->set_uid(kStatistics)
        .set_dim({shape_.slot_count, heads, length, 1})
        .set_stride({heads * length, length, 1, 1});
    return tensor;
  }
  TensorPointer as_bias(TensorPointer tensor, Array array) const {
    const int64_t rows = shape_.max_query_length, columns = shape_.max_key_length;
    tensor->set_uid(array)
        .set_dim({1, shape_.bias_heads, rows, columns})
        .set_stride({shape_.bias_heads * rows * columns, rows * columns, columns, 1});
    return tensor;
  }

  template <typename Options>
  Options configure(Options options) {
    options.set_attn_scale(shape_.scale)
        .set_causal_mask(shape_.causal)
        .set_padding_mask(true)
        .set_seq_len_q(get_vector(kQueryLengths, shape_.slot_count, fe::DataType_t::INT32))
        .set_seq_len_kv(get_vector(kKeyLengths, shape_.slot_count, fe::DataType_t::INT32));
    if (shape_.bias_heads > 0) options.set_bias(as_bias(add_tensor(), kBias));
    if (shape_.dropout_rate > 0) {
      options.set_dropout(shape_.dropout_rate, get_vector(kDropoutSeed, 1, fe::DataType_t::INT64),
                          get_vector(kDropoutOffset, 1, fe::DataType_t::INT64));
    }
    return options;
  }

  AttentionShape shape_;
  std::unique_ptr<Graph> graph_ = std::make_unique<Graph>();
  std::array<TensorPointer, kArrayCount> vectors_;
};

Graph* get_graph(const AttentionShape& shape, Pass pass) {
  // Never destroyed: the CUDA runtime may shut down first.
  static auto& graphs = *new std::map<std::pair<AttentionShape, Pass>, std::unique_ptr<Graph>>();
  const auto [entry, is_new] = graphs.try_emplace({shape, pass});
  if (is_new) entry->second = GraphBuilder(shape).build(pass);
  return entry->second.get();
}

}  // namespace

int64_t get_version() { return static_cast<int64_t>(cudnnGetVersion()); }

std::optional<int64_t> get_workspace_bytes(const AttentionShape& shape, Pass pass) {
  const Graph* graph = get_graph(shape, pass);
  return graph != nullptr ? std::optional(graph->get_workspace_size()) : std::nullopt;
}

void run_attention(const AttentionShape& shape, Pass pass, const Arrays& arrays, void* workspace,
                   void* stream) {
  std::unordered_map<int64_t, void*> pointers;
  for (int array = 0; array < kArrayCount; ++array) {
    if (arrays[array] != nullptr) pointers[array] = arrays[array];
  }
  check(cudnnSetStream(get_handle(), static_cast<cudaStream_t>(stream)));
  auto status = get_graph(shape, pass)->execute(get_handle(), pointers, workspace);
  if (status.is_bad()) throw std::runtime_error("cuDNN: " + status.get_message());
}

}  // namespace tandem::kernels::cuda::cudnn
