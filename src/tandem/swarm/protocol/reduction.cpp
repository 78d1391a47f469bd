#include "tandem/swarm/protocol/reduction.h"

#include <algorithm>
#include <cmath>

#include "tandem/kernels/cpu/optim/compress.h"

namespace tandem::swarm {

Reduction::Reduction(NodeContext& context, PeerId leader, const ReducePlan& plan,
                     ReducePlan::Reducer reducer, std::shared_ptr<ChunkedBuffer> sums)
    : context_(context),
      leader_(leader),
      layout_(context.config.get_layout(plan.parent.round + 1)),
      sums_(std::move(sums)),
      squared_norms_(plan.inputs.size()),
      remaining_chunk_count_(reducer.end - reducer.begin),
      report_{plan.key},
      next_report_time_(context.now + kHeartbeatInterval) {
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const ReducePlan::ReduceInput& input = plan.inputs[i];
    ChunkDownload download(context, input.key, std::ssize(layout_));
    download.add_source(input.peer, reducer.begin, reducer.end,
                        compute_window_size(plan.inputs.size()));
    inputs_.emplace(input.peer, InputState{std::move(download), input.factor, i});
  }
  for (int32_t index = reducer.begin; inputs_.empty() && index < reducer.end; ++index) {
    finish_chunk(index, std::vector<float>(layout_[index].size));
  }
}

bool Reduction::receive(PeerId from, const ChunkResponse& response) {
  const auto found = inputs_.find(from);
  if (found == inputs_.end() || !found->second.download.accepts(from, response)) return false;
  InputState& input = found->second;
  const Chunk& chunk = layout_[response.index];
  PartialSum& partial = partials_[response.index];
  double squared_norm = NAN;
  if (response.blob.size() == chunk.get_encoded_size()) {
    decoded_.resize(chunk.size);
    partial.sum.resize(chunk.size);
    chunk.decode(response.blob, decoded_.data());
    squared_norm =
        kernels::cpu::add_scaled(decoded_.data(), chunk.size, input.factor, partial.sum.data());
  }
  if (!std::isfinite(squared_norm)) {
    // This chunk's sum is corrupt and will never complete, so the leader must create a new plan.
    input.download.drop_source(from);
    report_.faulty_peer = from;
    next_report_time_ = context_.now;
    return true;
  }
  input.download.mark_received(response.index);
  squared_norms_[input.index] += squared_norm;
  ++report_.received_chunk_count;
  ++input.chunk_count;
  if (++partial.input_count == inputs_.size()) {
    finish_chunk(response.index, partial.sum);
    partials_.erase(response.index);
  }
  return true;
}

void Reduction::finish_chunk(int32_t index, const std::vector<float>& sum) {
  if (!(*sums_)[index]) (*sums_)[index] = layout_[index].encode(sum.data());
  if (--remaining_chunk_count_ > 0) return;
  report_.squared_norms = squared_norms_;
  next_report_time_ = context_.now;
}

void Reduction::advance() {
  if (remaining_chunk_count_ > 0) {
    for (auto& [peer, input] : inputs_) input.download.advance();
  }
  if (context_.now < next_report_time_) return;
  next_report_time_ = context_.now + kHeartbeatInterval;
  const auto get_chunk_count = [](const auto& entry) { return entry.second.chunk_count; };
  if (!inputs_.empty())
    report_.slowest_peer = std::ranges::min_element(inputs_, {}, get_chunk_count)->first;
  context_.send(leader_, report_);
}

}  // namespace tandem::swarm
