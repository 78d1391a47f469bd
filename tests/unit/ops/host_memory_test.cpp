#include "tandem/runtime/host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

namespace tandem::ops {
namespace {

TEST(HostMemory, RawBlocksOfAnySizeAreFreedAndLargeOnesReused) {
  runtime::reuse_host_memory();
  c10::Allocator& allocator = *c10::GetCPUAllocator();
  allocator.raw_deallocate(allocator.raw_allocate(100));
  void* large = allocator.raw_allocate(1 << 20);
  allocator.raw_deallocate(large);
  EXPECT_EQ(allocator.allocate(1 << 20).get(), large);
}

}  // namespace
}  // namespace tandem::ops
