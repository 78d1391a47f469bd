// A block handles one token.
#include "tandem/kernels/cuda/vector.cuh"

namespace tandem::kernels::cuda {
namespace {

constexpr int kVectorSize = 4, kThreadCount = 128;

template <typename T, int N>
__global__ void embedding_forward(Embedding op, const T* token_embedding,
                                  const float* position_embedding, float* out) {
  const int64_t token = blockIdx.x;
  for (int64_t first = threadIdx.x * N; first < op.width; first += kThreadCount * N) {
    const Columns<N> columns{first, op.width};
    Vector<N> x = columns.load(token_embedding, op.ids[token]);
    const Vector<N> position = columns.load(position_embedding, op.positions[token]);
    for (int i = 0; i < N; ++i) x[i] += position[i];
    columns.apply_dropout(op.dropout, token, x);
    columns.store(out, token, x);
  }
}

template <int N>
__global__ void embedding_scatter(Embedding op, const float* d_out, float* d_token_embedding,
                                  float* d_position_embedding) {
  const int64_t token = blockIdx.x;
  for (int64_t first = threadIdx.x * N; first < op.width; first += kThreadCount * N) {
    const Columns<N> columns{first, op.width};
    Vector<N> d = columns.load(d_out, token);
    columns.apply_dropout(op.dropout, token, d);
    columns.add_atomically(d_token_embedding, op.ids[token], d);
    columns.add_atomically(d_position_embedding, op.positions[token], d);
  }
}

}  // namespace

void CudaBackend::embedding(const Embedding& op, const void* token_embedding,
                            const float* position_embedding, float* out) {
  dispatch_vector<kVectorSize>(op.type, op.width, {token_embedding, position_embedding, out},
                               [&]<typename T, int N>(T, Size<N>) {
                                 launch(embedding_forward<T, N>, {op.token_count, kThreadCount}, op,
                                        static_cast<const T*>(token_embedding), position_embedding,
                                        out);
                               });
}

void CudaBackend::embedding_backward(const Embedding& op, const float* d_out,
                                     float* d_token_embedding, float* d_position_embedding) {
  dispatch_vector<kVectorSize>(op.type, op.width, {d_out, d_token_embedding, d_position_embedding},
                               [&]<int N>(auto, Size<N>) {
                                 launch(embedding_scatter<N>, {op.token_count, kThreadCount}, op,
                                        d_out, d_token_embedding, d_position_embedding);
                               });
}

}  // namespace tandem::kernels::cuda
