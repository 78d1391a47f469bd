// Makes an error on one rank an error on all ranks.
#pragma once

#include <functional>

#include "tandem/distributed/process_group.h"

namespace tandem::distributed {

// Collective: all ranks must call. Runs `function`; if it throws on one rank, this throws on all.
// Inside it, ranks may communicate only through `all_gather_checked`.
void run_collectively(const ProcessGroup& group, const std::function<void()>& function);

// Like ProcessGroup::all_gather, but throws if another rank has failed.
std::vector<std::string> all_gather_checked(const ProcessGroup& group, std::string bytes);

}  // namespace tandem::distributed
