// Per-thread timing of training phases. A thread is always in exactly one phase.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace tandem {

enum class Phase {
  kData,
  kForward,
  kBackward,
  kExchange,
  kOptimizer,
  kValidation,
  kCheckpoint,
  kOther
};

void enter_phase(Phase phase);

// Each phase's name, and this thread's seconds in it since the last call.
std::vector<std::pair<std::string_view, double>> take_phase_seconds();

}  // namespace tandem
