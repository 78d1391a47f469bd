#include "tandem/swarm/peer/snapshot.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "tandem/kernels/cpu/optim/compress.h"

namespace tandem::swarm {
namespace {

constexpr size_t kSnapshotChunkBytes = 1 << 20;

}  // namespace

ChunkedBuffer pack_snapshot(std::string header, const optim::Stateful::State& tensors) {
  ChunkedBuffer buffer{Blob(std::move(header))};
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor host = tensor.cpu().contiguous();
    const std::string_view bytes(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
    for (size_t offset = 0; offset < bytes.size(); offset += kSnapshotChunkBytes) {
      buffer.emplace_back(std::string(bytes.substr(offset, kSnapshotChunkBytes)));
    }
  }
  return buffer;
}

optim::Stateful::Reader make_snapshot_reader(const ChunkedBuffer& buffer,
                                             const optim::Stateful::State& expected_tensors) {
  std::map<std::string, size_t> first_chunk_indices;
  size_t next = 1;
  for (const auto& [name, tensor] : expected_tensors) {
    first_chunk_indices[name] = next;
    for (size_t offset = 0; offset < tensor.nbytes(); offset += kSnapshotChunkBytes, ++next) {
      const size_t size = std::min(kSnapshotChunkBytes, tensor.nbytes() - offset);
      if (next == buffer.size() || buffer[next].bytes().size() != size) return nullptr;
      const auto* values = reinterpret_cast<const float*>(buffer[next].bytes().data());
      if (tensor.scalar_type() == at::kFloat &&
          !std::isfinite(kernels::cpu::sum_squares(values, size / sizeof(float)))) {
        return nullptr;
      }
    }
  }
  if (next != buffer.size()) return nullptr;
  return [&buffer, first_chunk_indices](const std::string& name, at::IntArrayRef shape,
                                        c10::ScalarType type) {
    at::Tensor tensor = at::empty(shape, type);
    for (size_t offset = 0, chunk = first_chunk_indices.at(name); offset < tensor.nbytes();
         offset += kSnapshotChunkBytes, ++chunk) {
      buffer[chunk].bytes().copy(static_cast<char*>(tensor.data_ptr()) + offset,
                                 kSnapshotChunkBytes);
    }
    return tensor;
  };
}

}  // namespace tandem::swarm
