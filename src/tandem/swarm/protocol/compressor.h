#pragma once

#include <optional>

#include "tandem/distributed/process_group.h"
#include "tandem/swarm/protocol/codec.h"
#include "tandem/swarm/protocol/low_rank.h"

namespace tandem::swarm {

// Encodes a peer's update for a round into chunks, and decodes the round's sum. The model's tensors
// are concatenated into one vector, and a round averages all of it or, in DiLoCo, one fragment.
class Compressor {
 public:
  struct Shape {
    int64_t rows, columns;
  };
  // Allocates no model-sized buffer until it is used.
  Compressor(const std::vector<Shape>& tensors, const train::SwarmOptions::Shared& options,
             int64_t round_count);

  int64_t size() const { return size_; }
  Range get_range(int64_t round) const;
  const ChunkLayout& get_layout(int64_t round) const;

  struct EncodedUpdate {
    ChunkedBuffer chunks;  // empty if the update is not finite
    double norm = 0;
  };
  // `update` has the size of the round's range. With a lossy codec, the compression error of
  // earlier updates is added to it (error feedback).
  EncodedUpdate encode_update(int64_t round, const float* update);
  // Ends `round`. `is_included` is whether the last encoded update is part of the sum. The first of
  // PowerSGD's two rounds does not write `sum`.
  void decode_sum(int64_t round, const ChunkedBuffer& sums, bool is_included, float* sum);
  void reset_error_feedback() { errors_.clear(); }

  // Returns the PowerSGD bases, which are identical on all peers.
  std::span<float> get_bases();

 private:
  struct TensorInfo {
    int64_t offset, size, basis_offset;
    std::optional<LowRank> low_rank;
  };

  int64_t get_message_size(int64_t round) const;
  // Calls visit(tensor, its offset in the message).
  template <typename Visit>
  void for_each_message_tensor(int64_t round, const Visit& visit) const;
  std::vector<float> decode_values(int64_t round, const ChunkedBuffer& chunks) const;
  void expand_message(int64_t round, const std::vector<float>& message, float sign, float* values);

  std::vector<TensorInfo> tensors_;
  int64_t size_ = 0, round_count_, fragment_count_, bases_size_ = 0;
  bool is_low_rank_, has_error_feedback_;
  // Indexed by fragment, or by round parity for PowerSGD. The last entry covers all fragments.
  std::vector<ChunkLayout> layouts_;
  std::vector<float> bases_, errors_, pending_errors_;
};

}  // namespace tandem::swarm
