// Serializes named tensors as a ChunkedBuffer: a header, followed by each tensor's bytes in name
// order.
#pragma once

#include "tandem/optim/optimizer.h"
#include "tandem/swarm/protocol/bytes.h"

namespace tandem::swarm {

ChunkedBuffer pack_snapshot(std::string header, const optim::Stateful::State& tensors);

// Returns a reader of `buffer`, which must outlive it. Null unless `buffer` contains exactly the
// sizes of `expected_tensors`, and all its values are finite.
optim::Stateful::Reader make_snapshot_reader(const ChunkedBuffer& buffer,
                                             const optim::Stateful::State& expected_tensors);

}  // namespace tandem::swarm
