#include "tandem/runtime/host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "tandem/core/cgroups.h"

namespace tandem::runtime {
namespace {

// A best-fit allocator that coalesces adjacent free ranges, so that steps of different sizes reuse
// the same pages.
class Arena {
 public:
  void* allocate(size_t bytes) {
    // Sizes that are multiples of a page would put every array on the same cache sets.
    bytes = (bytes + kPageBytes - 1) / kPageBytes * kPageBytes + kCacheSetOffset;
    const std::scoped_lock lock(mutex_);
    auto best = free_.end();
    for (auto it = free_.begin(); it != free_.end(); ++it) {
      if (it->second >= bytes && (best == free_.end() || it->second < best->second)) best = it;
    }
    if (best == free_.end()) best = grow(bytes);
    const auto [start, size] = *best;
    free_.erase(best);
    if (size > bytes) free_[start + bytes] = size - bytes;
    used_[start] = bytes;
    return start;
  }

  // Returns false if the memory is not the arena's.
  bool release(void* pointer) {
    const std::scoped_lock lock(mutex_);
    auto* start = static_cast<char*>(pointer);
    const auto used = used_.extract(start);
    if (used.empty()) return false;
    const auto range = free_.emplace(start, used.mapped()).first;
    merge_with_next(range);
    if (range != free_.begin()) merge_with_next(std::prev(range));
    return true;
  }

 private:
  using FreeList = std::map<char*, size_t>;
  static constexpr size_t kPageBytes = 4096, kCacheSetOffset = 256, kHugePageBytes = 2 << 20,
                          kBlockBytes = 256 << 20;

  FreeList::iterator grow(size_t bytes) {
    const size_t size =
        (std::max(bytes, kBlockBytes) + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
    void* block = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) throw std::bad_alloc();
    ::madvise(block, size, MADV_HUGEPAGE);
    return free_.emplace(static_cast<char*>(block), size).first;
  }

  void merge_with_next(FreeList::iterator range) {
    const auto next = std::next(range);
    if (next == free_.end() || range->first + range->second != next->first) return;
    range->second += next->second;
    free_.erase(next);
  }

  std::mutex mutex_;
  FreeList free_;
  std::unordered_map<char*, size_t> used_;
};

// Never destroyed, since static tensors may be freed after it.
Arena& get_arena() {
  static auto* const instance = new Arena;
  return *instance;
}

struct ArenaAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t kMinArenaBytes = 64 << 10;
    void* data = bytes < kMinArenaBytes ? c10::alloc_cpu(bytes) : get_arena().allocate(bytes);
    return {data, data, raw_deleter(), c10::Device(c10::kCPU)};
  }
  // ATen's oneDNN ops free through this, with nothing but the pointer.
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* pointer) {
      if (!get_arena().release(pointer)) c10::free_cpu(pointer);
    };
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

// The number after the token `key` in a procfs or sysfs file, or its first number if `key` is
// empty.
std::optional<int64_t> read_number(const std::filesystem::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string token; !key.empty() && file >> token && token != key;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The page cache does not count as used: the kernel reclaims it before it kills a process.
int64_t get_cgroup_available_bytes() {
  int64_t min_bytes = std::numeric_limits<int64_t>::max();
  for (const auto& [directory, is_v2] : list_cgroups("memory")) {
    const auto limit = read_number(directory / (is_v2 ? "memory.max" : "memory.limit_in_bytes"));
    const auto used = read_number(directory / "memory.stat", is_v2 ? "anon" : "total_rss");
    if (limit) min_bytes = std::min(min_bytes, *limit - used.value_or(0));
  }
  return min_bytes;
}

int64_t read_process_status_bytes(const std::string& key) {
  return read_number("/proc/self/status", key).value_or(0) * 1024;
}

}  // namespace

void reuse_host_memory() {
  static auto* const allocator = new ArenaAllocator;
  c10::SetCPUAllocator(allocator, /*priority=*/1);
}

int64_t get_available_host_bytes() {
  int64_t bytes = get_cgroup_available_bytes();
  if (const auto kib = read_number("/proc/meminfo", "MemAvailable:")) {
    bytes = std::min(bytes, *kib * 1024);
  }
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    bytes = std::min(bytes,
                     static_cast<int64_t>(limit.rlim_cur) - read_process_status_bytes("VmSize:"));
  }
  return std::max<int64_t>(bytes, 0);
}

int64_t get_peak_host_bytes() { return read_process_status_bytes("VmHWM:"); }

}  // namespace tandem::runtime
