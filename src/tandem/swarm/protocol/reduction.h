#pragma once

#include "tandem/swarm/protocol/chunk_transfer.h"

namespace tandem::swarm {

// A reducer's part of a ReducePlan: downloads its chunk range of every input, and encodes the sums.
class Reduction {
 public:
  // Writes the range [reducer.begin, reducer.end) of `sums`, and reports to `leader`.
  Reduction(NodeContext& context, PeerId leader, const ReducePlan& plan,
            ReducePlan::Reducer reducer, std::shared_ptr<ChunkedBuffer> sums);

  // Returns whether `response` belongs to this reduction.
  bool receive(PeerId from, const ChunkResponse& response);
  void advance();

 private:
  struct InputState {
    ChunkDownload download;
    float factor;
    size_t index;
    int64_t chunk_count = 0;
  };
  struct PartialSum {
    std::vector<float> sum;
    size_t input_count = 0;
  };

  void finish_chunk(int32_t index, const std::vector<float>& sum);

  NodeContext& context_;
  PeerId leader_;
  const ChunkLayout& layout_;
  std::shared_ptr<ChunkedBuffer> sums_;
  std::map<PeerId, InputState> inputs_;
  std::map<int32_t, PartialSum> partials_;
  std::vector<float> decoded_;
  std::vector<double> squared_norms_;
  int64_t remaining_chunk_count_;
  ReduceReport report_;
  Time next_report_time_;
};

}  // namespace tandem::swarm
