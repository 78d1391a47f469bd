// The protocol between a launcher process and its ranks. mpirun forwards the launcher's input to
// rank 0 and every rank's stdout back, also from other hosts, and writes its own errors to stderr.
//
// The input is the worker arguments, and later one byte that requests a stop. End of input means
// that the launcher has exited. The output is one line per event.
#pragma once

#include <optional>
#include <string_view>

#include "tandem/core/options.h"
#include "tandem/distributed/transport.h"

namespace tandem::distributed {

// Set for the ranks that Tandem launches.
constexpr auto kLaunchedVariable = "TANDEM_LAUNCHED";

struct Event {
  enum Kind {
    kJoined,
    kLog,       // `text` is for stderr
    kTraining,  // the output directory is ready, and the first step begins
    kDone,      // `text` is for stdout
    kFailed,
    kRankLost,  // a rank died or hung
  } kind;
  std::string text;
  int status = 0;
};

// The launcher's side.
std::string encode_worker_arguments(const Strings& worker_arguments);
std::optional<Event> decode_event(std::string_view line);

// The ranks' side.
void send_event(const Event& event);
// Collective: all ranks must call it. Afterwards, rank 0 receives SIGTERM when the launcher
// requests a stop, and is killed if the launcher is killed.
Strings receive_worker_arguments(Transport& transport);

}  // namespace tandem::distributed
