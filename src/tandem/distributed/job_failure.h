#pragma once

#include <string>

namespace tandem::distributed {

constexpr int kFailureStatus = 1, kUserErrorStatus = 2;

struct Failure {
  int status = kFailureStatus;
  std::string message;
  bool is_rank_lost = false;  // a rank died or hung, which a restart may fix
};

}  // namespace tandem::distributed
