#include "tandem/core/phases.h"

#include <array>
#include <chrono>

namespace tandem {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::array kPhaseNames = {"data",      "forward",    "backward",   "exchange",
                                    "optimizer", "validation", "checkpoint", "other"};

thread_local struct {
  Phase phase = Phase::kOther;
  Clock::time_point start_time = Clock::now();
  std::array<double, kPhaseNames.size()> seconds{};
} phase_timer;

}  // namespace

void enter_phase(Phase phase) {
  const Clock::time_point now = Clock::now();
  phase_timer.seconds[static_cast<size_t>(std::exchange(phase_timer.phase, phase))] +=
      std::chrono::duration<double>(now - std::exchange(phase_timer.start_time, now)).count();
}

std::vector<std::pair<std::string_view, double>> take_phase_seconds() {
  enter_phase(phase_timer.phase);
  std::vector<std::pair<std::string_view, double>> phase_seconds;
  phase_seconds.reserve(kPhaseNames.size());
  for (size_t i = 0; i < kPhaseNames.size(); ++i) {
    phase_seconds.emplace_back(kPhaseNames[i], std::exchange(phase_timer.seconds[i], 0));
  }
  return phase_seconds;
}

}  // namespace tandem
