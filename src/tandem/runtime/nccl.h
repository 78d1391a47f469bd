#pragma once

#include "tandem/distributed/transport.h"
#include "tandem/runtime/device.h"

namespace tandem::runtime {

// For a job on GPUs: assigns one GPU to each rank of a host, and returns a transport that also
// sends messages in GPU memory, over NCCL. Returns null for a job on CPUs or a single process.
// Collective: all ranks must call it, before `resolve_device`.
//
// A rank's operations run in the order in which it starts them, so all ranks must start them in the
// same order. Waiting for one blocks only later work on the GPU stream, not the host.
std::unique_ptr<distributed::Transport> create_gpu_transport(distributed::Transport* host,
                                                             DeviceKind kind);

}  // namespace tandem::runtime
