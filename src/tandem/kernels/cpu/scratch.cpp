#include "tandem/kernels/cpu/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "tandem/kernels/cpu/threads.h"

namespace tandem::kernels::cpu {
namespace {

constexpr int64_t kHugePageBytes = 2 << 20;
constexpr int64_t kMinChunkBytes = 8 << 20;  // only the pages that are touched take memory

struct Unmap {
  size_t bytes;
  void operator()(void* mapping) const { munmap(mapping, bytes); }
};

struct Chunk {
  std::unique_ptr<void, Unmap> mapping;
  std::byte* data;
  int64_t size;
};

Chunk map_chunk(int64_t bytes) {
  const int64_t size = std::max(kMinChunkBytes, round_up(bytes, kHugePageBytes));
  const size_t mapped = size + kHugePageBytes;
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  void* data = mapping;
  size_t space = mapped;
  std::align(kHugePageBytes, size, data, space);
#ifdef MADV_HUGEPAGE
  madvise(data, size, MADV_HUGEPAGE);
#endif
  return {{mapping, Unmap{mapped}}, static_cast<std::byte*>(data), size};
}

// The chunks after `chunk` are free, and so is that one from `used` on.
thread_local struct {
  std::vector<Chunk> chunks;
  size_t chunk = 0;
  int64_t used = 0;
} stack;

}  // namespace

Scratch::Scratch() : chunk_(stack.chunk), used_(stack.used) {}

Scratch::~Scratch() {
  stack.chunk = chunk_;
  stack.used = used_;
}

void* Scratch::allocate_bytes(int64_t bytes) {
  auto& [chunks, chunk, used] = stack;
  if (used > 0 && used + bytes > chunks[chunk].size) {
    ++chunk;
    used = 0;
  }
  if (chunk == chunks.size()) chunks.push_back(map_chunk(bytes));
  if (bytes > chunks[chunk].size) chunks[chunk] = map_chunk(bytes);
  void* allocation = chunks[chunk].data + used;
  used += round_up(bytes, kCacheLineBytes);
  return allocation;
}

Matrix Scratch::allocate_matrix(Type type, int64_t row_count, int64_t column_count) {
  // With an odd number of cache lines per row, a column maps to all cache sets.
  const int64_t row_bytes =
      (ceil_div(column_count * get_element_size(type), kCacheLineBytes) | 1) * kCacheLineBytes;
  return {type, allocate_bytes(row_count * row_bytes), row_bytes / get_element_size(type)};
}

}  // namespace tandem::kernels::cpu
