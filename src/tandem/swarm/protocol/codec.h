// The wire encoding of a float vector: a list of independently encoded chunks.
#pragma once

#include <span>
#include <vector>

#include "tandem/swarm/protocol/bytes.h"
#include "tandem/train/config/swarm_options.h"

namespace tandem::swarm {

using Codec = train::SwarmOptions::Codec;

struct Chunk {
  int64_t offset, size;
  Codec codec;  // kNone, kFloat16, kUniform8 or kBlockwise8

  int64_t get_encoded_size() const;
  // The values must be finite.
  Blob encode(const float* values) const;
  // `blob` must have the size `get_encoded_size()`.
  void decode(const Blob& blob, float* values) const;
};

using ChunkLayout = std::vector<Chunk>;

// Splits the concatenation of tensors of `tensor_sizes` into chunks. Only small tensors share a
// chunk.
ChunkLayout make_chunk_layout(std::span<const int64_t> tensor_sizes, Codec codec);

}  // namespace tandem::swarm
