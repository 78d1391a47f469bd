#pragma once

#include <cstdint>

namespace tandem::runtime {

// Installs an allocator that caches large CPU tensors in huge pages. Requesting new pages from the
// OS in each step would cost a third of the step time.
void reuse_host_memory();

// The minimum of the memory available on the machine, in the cgroup and under RLIMIT_AS.
int64_t get_available_host_bytes();

int64_t get_peak_host_bytes();

}  // namespace tandem::runtime
