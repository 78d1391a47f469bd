// Attention without tensor cores, for the cases that no library supports. It streams over tiles of
// 64 x 64 scores and keeps none. A block handles one tile of rows of one sequence and head, and 64
// channels of the result. A thread computes 4 x 4 values of each tile.
#include <cfloat>

#include "tandem/kernels/cuda/reduce.cuh"

namespace tandem::kernels::cuda {
namespace {

constexpr int kTile = 64, kPatch = 4, kRowLanes = kTile / kPatch;
constexpr int kThreadCount = kRowLanes * kRowLanes;

struct Patch {
  Vector<kPatch> rows[kPatch];

  __device__ Vector<kPatch>& operator[](int i) { return rows[i]; }
};

// The operands of a tile's GEMM, indexed by the summed dimension first.
using Operand = float[kTile][kTile + kPatch];
struct alignas(16) Operands {
  Operand left, right;
};

__device__ int get_first_row() { return threadIdx.x / kRowLanes * kPatch; }
__device__ int get_first_column() { return threadIdx.x % kRowLanes * kPatch; }

// Up to kTile tokens of one head.
template <typename T>
struct TokenTile {
  __device__ TokenTile(const Heads& heads, int64_t first_token, int64_t head, int head_size,
                       int available)
      : data(static_cast<T*>(heads.data) + first_token * heads.stride + head * head_size),
        stride(heads.stride),
        count(min(available, int{kTile})),
        head_size(head_size) {}

  // Copies kTile channels, with zeros outside the tile.
  __device__ void load(Operand& operand, int first_channel, bool by_channel) const {
    const int channel = threadIdx.x % kTile;
#pragma unroll 4
    for (int token = threadIdx.x / kTile; token < kTile; token += kThreadCount / kTile) {
      const bool inside = token < count && first_channel + channel < head_size;
      (by_channel ? operand[channel][token] : operand[token][channel]) =
          inside ? static_cast<float>(data[token * stride + first_channel + channel]) : 0;
    }
  }

  __device__ void store(Patch& patch, int first_channel) const {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
#pragma unroll
      for (int j = 0; j < kPatch; ++j) {
        const int token = get_first_row() + i, channel = first_channel + get_first_column() + j;
        if (token < count && channel < head_size) {
          data[token * stride + channel] = static_cast<T>(patch[i][j]);
        }
      }
    }
  }

  T* data;
  int64_t stride;
  int count, head_size;
};

// Threads whose patch is outside `row_count` x `column_count` do nothing.
__device__ void multiply_operands(Patch& sums, int k_size, int row_count, int column_count) {
  const Operands& operands = get_shared<Operands>();
  if (get_first_row() >= row_count || get_first_column() >= column_count) return;
#pragma unroll 4
  for (int k = 0; k < k_size; ++k) {
    const auto left = Columns<kPatch>{get_first_row(), kTile}.load(operands.left[k]);
    const auto right = Columns<kPatch>{get_first_column(), kTile}.load(operands.right[k]);
    for (int i = 0; i < kPatch; ++i) {
      for (int j = 0; j < kPatch; ++j) sums[i][j] += left[i] * right[j];
    }
  }
}

// rows columns'
template <typename T>
__device__ Patch compute_dot_products(const TokenTile<T>& rows, const TokenTile<T>& columns) {
  Operands& operands = get_shared<Operands>();
  Patch sums;
  for (int first = 0; first < rows.head_size; first += kTile) {
    __syncthreads();  // the previous operands may still be in use
    rows.load(operands.left, first, /*by_channel=*/true);
    columns.load(operands.right, first, /*by_channel=*/true);
    __syncthreads();
    multiply_operands(sums, min(rows.head_size - first, int{kTile}), rows.count, columns.count);
  }
  return sums;
}

// sums += weights values, for kTile channels of the values.
template <typename T>
__device__ void add_weighted_tokens(Patch& sums, Patch& weights, int row_count,
                                    const TokenTile<T>& values, int first_channel) {
  Operands& operands = get_shared<Operands>();
  __syncthreads();  // the previous operands may still be in use
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      operands.left[get_first_column() + j][get_first_row() + i] = weights[i][j];
    }
  }
  values.load(operands.right, first_channel, /*by_channel=*/false);
  __syncthreads();
  multiply_operands(sums, values.count, row_count, values.head_size - first_channel);
}

// A block's part of the grid, and its sequence. Query and key indices are within the sequence.
struct Task {
  __device__ Task(const Attention& op, uint32_t tile_count, uint32_t head_count) {
    const uint32_t chunk_count = (op.head_size + kTile - 1) / kTile;
    const uint32_t per_head = tile_count * chunk_count, slot = blockIdx.x / per_head / head_count;
    first_row = blockIdx.x % tile_count * kTile;
    first_channel = blockIdx.x % per_head / tile_count * kTile;
    head = blockIdx.x / per_head % head_count;
    query_begin = op.sequences.query_offsets[slot];
    query_length = op.sequences.query_offsets[slot + 1] - query_begin;
    key_begin = op.sequences.key_offsets[slot];
    key_length = op.sequences.key_lengths[slot];
    prefix_length = op.local_mask.grid_size > 0 ? op.sequences.prefix_lengths[slot] : 0;
  }

  __device__ int get_position(int query) const { return key_length - query_length + query; }

  // Past the last key that a tile of queries can see.
  __device__ int get_key_end(const Attention& op) const {
    return op.causal ? min(key_length, get_position(first_row + kTile)) : key_length;
  }

  __device__ bool is_visible(const Attention& op, int query, int key) const {
    if (query >= query_length || key >= key_length) return false;
    const int position = get_position(query);
    return !op.causal ||
           (key <= position && op.local_mask.allows(position - prefix_length, key - prefix_length));
  }

  __device__ int64_t get_bias_index(const Attention& op, int head, int query, int key) const {
    return head * (2 * op.max_relative_distance + 1) + op.max_relative_distance + key -
           get_position(query);
  }

  __device__ float get_score(const Attention& op, float dot, int head, int query, int key) const {
    return op.scale *
           (op.bias != nullptr ? dot + op.bias[get_bias_index(op, head, query, key)] : dot);
  }

  __device__ float get_dropout_factor(const Attention& op, int head, int query, int key) const {
    if (op.dropout.token_keys == nullptr) return 1;
    const uint32_t stream =
        compute_stream_bits(op.dropout.get_token_stream(query_begin + query), head);
    return compute_stream_bits(stream, key) >= op.dropout.threshold ? op.dropout.scale : 0;
  }

  // In the statistics, which are [tokens, heads].
  __device__ int64_t get_statistics_index(const Attention& op, int head, int query) const {
    return (query_begin + query) * op.head_count + head;
  }

  template <typename T>
  __device__ TokenTile<T> get_queries(const Attention& op, const Heads& heads, int head,
                                      int first) const {
    return TokenTile<T>(heads, query_begin + first, head, op.head_size, query_length - first);
  }
  template <typename T>
  __device__ TokenTile<T> get_keys(const Attention& op, const Heads& heads, int key_head,
                                   int first) const {
    return TokenTile<T>(heads, key_begin + first, key_head, op.head_size, key_length - first);
  }

  int first_row, first_channel, head;
  int query_begin, query_length, key_begin, key_length, prefix_length;
};

template <typename T>
__global__ void __launch_bounds__(kThreadCount) attention_forward(Attention op, uint32_t tiles) {
  const Task task(op, tiles, op.head_count);
  if (task.first_row >= task.query_length) return;
  const int head = task.head, key_head = head / op.k.queries_per_kv_head;
  const auto queries = task.get_queries<T>(op, op.q, head, task.first_row);
  Patch out;
  Vector<kPatch> running_max{{-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}}, divisor;
  for (int first_key = 0; first_key < task.get_key_end(op); first_key += kTile) {
    Patch weights = compute_dot_products(queries, task.get_keys<T>(op, op.k, key_head, first_key));
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const int query = task.first_row + get_first_row() + i, keys = first_key + get_first_column();
      float max = running_max[i];
#pragma unroll
      for (int j = 0; j < kPatch; ++j) {
        weights[i][j] = task.is_visible(op, query, keys + j)
                            ? task.get_score(op, weights[i][j], head, query, keys + j)
                            : -INFINITY;
        max = fmaxf(max, weights[i][j]);
      }
      for (int distance = kRowLanes / 2; distance > 0; distance /= 2) {
        max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, distance));
      }
      const float correction = __expf(running_max[i] - max);
      running_max[i] = max;
      divisor[i] *= correction;
#pragma unroll
      for (int j = 0; j < kPatch; ++j) {
        out[i][j] *= correction;
        divisor[i] += weights[i][j] = __expf(weights[i][j] - max);
        if (weights[i][j] > 0) weights[i][j] *= task.get_dropout_factor(op, head, query, keys + j);
      }
    }
    add_weighted_tokens(out, weights, queries.count,
                        task.get_keys<T>(op, op.v, key_head, first_key), task.first_channel);
  }
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    const float total = sum_lanes(divisor[i], kRowLanes);
    for (int j = 0; j < kPatch; ++j) out[i][j] = __fdividef(out[i][j], total);
    const int query = task.first_row + get_first_row() + i;
    if (query < task.query_length && task.first_channel + get_first_column() == 0) {
      op.saved_statistics[task.get_statistics_index(op, head, query)] =
          running_max[i] + logf(total);
    }
  }
  task.get_queries<T>(op, op.out, head, task.first_row).store(out, task.first_channel);
}

// delta[token, head] = d_out . out, by one warp each.
template <typename T>
__global__ void attention_delta(Attention op, Heads d_out, float* delta) {
  const int64_t index = (int64_t{blockIdx.x} * kThreadCount + threadIdx.x) / kWarpSize;
  const int64_t token = index / op.head_count, first = index % op.head_count * op.head_size;
  if (token >= op.sequences.query_count) return;
  const T* const out = static_cast<const T*>(op.out.data) + token * op.out.stride + first;
  const T* const gradient = static_cast<const T*>(d_out.data) + token * d_out.stride + first;
  float sum = 0;
  for (int i = threadIdx.x % kWarpSize; i < op.head_size; i += kWarpSize) {
    sum += static_cast<float>(out[i]) * static_cast<float>(gradient[i]);
  }
  sum = sum_lanes(sum);
  if (threadIdx.x % kWarpSize == 0) delta[index] = sum;
}

// Replaces a tile of q k' by the attention weights after dropout, and the matching tile of d_out v'
// by the gradient of q k'. With kByKey the tiles' rows are keys.
template <bool kByKey>
__device__ void differentiate_scores(const Attention& op, const Task& task, const float* delta,
                                     int head, int first_column, Patch& weights, Patch& d_dots) {
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      const int row = task.first_row + get_first_row() + i;
      const int column = first_column + get_first_column() + j;
      const int query = kByKey ? column : row, key = kByKey ? row : column;
      if (!task.is_visible(op, query, key)) {
        weights[i][j] = d_dots[i][j] = 0;
        continue;
      }
      const int64_t index = task.get_statistics_index(op, head, query);
      const float weight =
          __expf(task.get_score(op, weights[i][j], head, query, key) - op.saved_statistics[index]);
      const float dropout_factor = task.get_dropout_factor(op, head, query, key);
      weights[i][j] = weight * dropout_factor;
      d_dots[i][j] = op.scale * weight * (d_dots[i][j] * dropout_factor - delta[index]);
      if (!kByKey && op.d_bias != nullptr && task.first_channel == 0) {
        atomicAdd(op.d_bias + task.get_bias_index(op, head, query, key), d_dots[i][j]);
      }
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreadCount)
    attention_query_gradient(Attention op, Heads d_out, Heads d_q, const float* delta,
                             uint32_t tiles) {
  const Task task(op, tiles, op.head_count);
  if (task.first_row >= task.query_length) return;
  const int head = task.head, key_head = head / op.k.queries_per_kv_head;
  const auto queries = task.get_queries<T>(op, op.q, head, task.first_row);
  Patch sums;
  for (int first_key = 0; first_key < task.get_key_end(op); first_key += kTile) {
    const auto keys = task.get_keys<T>(op, op.k, key_head, first_key);
    Patch weights = compute_dot_products(queries, keys);
    Patch d_dots = compute_dot_products(task.get_queries<T>(op, d_out, head, task.first_row),
                                        task.get_keys<T>(op, op.v, key_head, first_key));
    differentiate_scores</*kByKey=*/false>(op, task, delta, head, first_key, weights, d_dots);
    add_weighted_tokens(sums, d_dots, queries.count, keys, task.first_channel);
  }
  task.get_queries<T>(op, d_q, head, task.first_row).store(sums, task.first_channel);
}

// With two blocks on a multiprocessor it would spill registers.
template <typename T>
__global__ void __launch_bounds__(kThreadCount, 1)
    attention_key_gradient(Attention op, Heads d_out, Heads d_k, Heads d_v, const float* delta,
                           uint32_t tiles) {
  const Task task(op, tiles, op.head_count / op.k.queries_per_kv_head);
  if (task.first_row >= task.key_length) return;
  const int key_head = task.head, group_size = op.k.queries_per_kv_head;
  const auto keys = task.get_keys<T>(op, op.k, key_head, task.first_row);
  const int query_begin = op.causal ? max(0, task.first_row - task.get_position(0)) : 0;
  Patch key_sums, value_sums;
  for (int head = key_head * group_size; head < (key_head + 1) * group_size; ++head) {
    for (int first_query = query_begin; first_query < task.query_length; first_query += kTile) {
      const auto queries = task.get_queries<T>(op, op.q, head, first_query);
      const auto gradients = task.get_queries<T>(op, d_out, head, first_query);
      Patch weights = compute_dot_products(keys, queries);
      Patch d_dots =
          compute_dot_products(task.get_keys<T>(op, op.v, key_head, task.first_row), gradients);
      differentiate_scores</*kByKey=*/true>(op, task, delta, head, first_query, weights, d_dots);
      add_weighted_tokens(value_sums, weights, keys.count, gradients, task.first_channel);
      add_weighted_tokens(key_sums, d_dots, keys.count, queries, task.first_channel);
    }
  }
  task.get_keys<T>(op, d_k, key_head, task.first_row).store(key_sums, task.first_channel);
  task.get_keys<T>(op, d_v, key_head, task.first_row).store(value_sums, task.first_channel);
}

Grid make_grid(const Attention& op, int64_t tile_count, int64_t head_count) {
  return {op.sequences.slot_count * head_count * ceil_div(op.head_size, kTile) * tile_count,
          kThreadCount};
}

}  // namespace

int64_t CudaBackend::get_attention_saved_size(const Attention& op) const {
  return op.sequences.query_count * op.head_count;
}

void CudaBackend::attention(const Attention& op) {
  const int64_t tiles = ceil_div(op.sequences.max_query_length, kTile);
  dispatch_type(op.type, [&]<typename T>(T) {
    launch(attention_forward<T>, make_grid(op, tiles, op.head_count), op, tiles);
  });
}

void CudaBackend::attention_backward(const Attention& op, Heads d_out, Heads d_q, Heads d_k,
                                     Heads d_v) {
  const int64_t row_count = get_attention_saved_size(op);
  const std::shared_ptr<void> scratch = get_host().allocate(row_count * sizeof(float));
  auto* const delta = static_cast<float*>(scratch.get());
  const int64_t query_tiles = ceil_div(op.sequences.max_query_length, kTile);
  const int64_t key_tiles = ceil_div(op.sequences.max_key_length, kTile);
  dispatch_type(op.type, [&]<typename T>(T) {
    launch(attention_delta<T>, {ceil_div(row_count * kWarpSize, kThreadCount), kThreadCount}, op,
           d_out, delta);
    launch(attention_query_gradient<T>, make_grid(op, query_tiles, op.head_count), op, d_out, d_q,
           delta, query_tiles);
    launch(attention_key_gradient<T>,
           make_grid(op, key_tiles, op.head_count / op.k.queries_per_kv_head), op, d_out, d_k, d_v,
           delta, key_tiles);
  });
}

}  // namespace tandem::kernels::cuda
