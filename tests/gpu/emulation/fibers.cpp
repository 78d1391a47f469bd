// A warp runs as far as it can before the next one starts, so a missing barrier gives a wrong
// result. The order of warps and lanes is reversed in every other block and launch.
#include "gpu/emulation/fibers.h"

#include <sys/mman.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <vector>

#include "gpu/emulation/emulation.h"

// Saves the callee-saved registers and the stack pointer in `from`, and resumes the stack `to`.
// swapcontext would make a system call each time.
extern "C" void tandem_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl tandem_switch_stack
  .hidden tandem_switch_stack
tandem_switch_stack:
  .irp r, rbx, rbp, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbp, rbx
  pop %\r
  .endr
  ret
  .popsection
)");

namespace tandem::emulation {
namespace {

constexpr int kWarpSize = 32, kMaxThreadCount = 1024;

enum class State { kAtBarrier, kAtShuffle, kDone };

struct Fiber {
  void* stack = nullptr;
  State state = State::kDone;
  // Two shuffles in a row use different values, since a lane may reach the second before another
  // has finished the first.
  uint32_t shuffle_count = 0;
  std::array<float, 2> values{};
};

std::array<Fiber, kMaxThreadCount> fibers;
void* scheduler_stack = nullptr;
const std::function<void()>* current_kernel = nullptr;

void require(bool condition, const char* message) {
  if (condition) return;
  std::cerr << "emulated GPU: " << message << '\n';
  std::abort();
}

void suspend_fiber(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  tandem_switch_stack(&fiber.stack, scheduler_stack);
}

void run_fiber() {
  (*current_kernel)();
  suspend_fiber(State::kDone);
}

void reset_fiber(uint32_t index) {
  // The odd size keeps the stacks in different cache sets.
  constexpr size_t kStackWords = ((64 << 10) + 448) / sizeof(void*), kSavedRegisterCount = 6;
  static auto* const stacks =
      static_cast<void**>(::mmap(nullptr, kMaxThreadCount * kStackWords * sizeof(void*),
                                 PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  // A function starts with the stack 8 bytes off a multiple of 16.
  void** const return_address = stacks + (index + 1) * kStackWords - 2;
  *return_address = reinterpret_cast<void*>(run_fiber);
  fibers[index] = {.stack = static_cast<void*>(return_address - kSavedRegisterCount)};
}

// Until the warp reaches a barrier or its end.
State run_warp(uint32_t first, bool reversed) {
  for (;;) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      threadIdx.x = first + (reversed ? kWarpSize - 1 - lane : lane);
      tandem_switch_stack(&scheduler_stack, fibers[threadIdx.x].stack);
    }
    const State state = fibers[first].state;
    for (int lane = 1; lane < kWarpSize; ++lane) {
      require(fibers[first + lane].state == state, "only some lanes reach a barrier or a shuffle");
    }
    if (state != State::kAtShuffle) return state;
  }
}

void run_block(bool reversed) {
  for (uint32_t thread = 0; thread < blockDim.x; ++thread) reset_fiber(thread);
  for (uint32_t done_count = 0; done_count == 0;) {
    for (uint32_t first = 0; first < blockDim.x; first += kWarpSize) {
      const State state = run_warp(reversed ? blockDim.x - kWarpSize - first : first, reversed);
      if (state == State::kDone) done_count += kWarpSize;
    }
    require(done_count == 0 || done_count == blockDim.x, "only some warps reach a barrier");
  }
}

}  // namespace

void wait_for_block() { suspend_fiber(State::kAtBarrier); }

float exchange_in_warp(float value, int distance) {
  require(distance < kWarpSize, "a shuffle leaves its warp");
  const uint32_t thread = threadIdx.x, parity = fibers[thread].shuffle_count++ % 2;
  fibers[thread].values[parity] = value;
  suspend_fiber(State::kAtShuffle);
  return fibers[thread ^ distance].values[parity];
}

void run_grid(int64_t block_count, int64_t thread_count, int64_t shared_bytes,
              const std::function<void()>& kernel) {
  const Settings& settings = get_settings();
  require(block_count <= std::numeric_limits<int32_t>::max(), "a grid has too many blocks");
  require(thread_count > 0 && thread_count <= kMaxThreadCount && thread_count % kWarpSize == 0,
          "a block must have 1 to 32 full warps");
  require(shared_bytes < settings.properties.shared_bytes_per_multiprocessor,
          "a block has too much shared memory");
  static uint64_t launch_count = 0;
  ++launch_count;
  current_kernel = &kernel;
  blockDim.x = thread_count;
  std::vector<uint8_t> shared;
  const int64_t first = settings.last_block_count > 0
                            ? std::max<int64_t>(0, block_count - settings.last_block_count)
                            : 0;
  for (int64_t block = first; block < block_count; ++block) {
    blockIdx.x = block;
    ++block_serial;
    shared.assign(shared_bytes, 0xFF);
    dynamic_shared = shared.data();
    run_block((launch_count + block) % 2 == 1);
  }
}

}  // namespace tandem::emulation
