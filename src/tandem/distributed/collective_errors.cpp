#include "tandem/distributed/collective_errors.h"

#include <exception>

#include "tandem/core/error.h"

namespace tandem::distributed {
namespace {

// The status byte at the end of each message. A rank that fails sends its error as its next
// message.
constexpr char kStatusOk = '+', kStatusUserError = 'u', kStatusInternalError = 'f';

// An error that must not be sent to the other ranks, since they have it already or are unreachable.
// It does not derive from std::exception, so that no handler below `run_collectively` catches it.
struct CollectiveFailure {
  std::exception_ptr error;
};

}  // namespace

std::vector<std::string> all_gather_checked(const ProcessGroup& group, std::string bytes) {
  if (group.size() == 1) return {std::move(bytes)};
  bytes += kStatusOk;
  std::vector<std::string> messages;
  try {
    messages = group.all_gather(std::move(bytes));
  } catch (...) {
    throw CollectiveFailure{std::current_exception()};
  }
  for (int other_rank = 0; other_rank < group.size(); ++other_rank) {
    const char status = messages[other_rank].back();
    messages[other_rank].pop_back();
    if (status == kStatusOk) continue;
    const std::string message =
        std::format("{} (seen by rank {})", messages[other_rank], other_rank);
    throw CollectiveFailure{status == kStatusUserError
                                ? std::make_exception_ptr(UserError("{}", message))
                                : std::make_exception_ptr(std::runtime_error(message))};
  }
  return messages;
}

void run_collectively(const ProcessGroup& group, const std::function<void()>& function) try {
  if (group.size() == 1) return function();
  try {
    function();
  } catch (const std::exception& error) {
    const bool is_user_error = dynamic_cast<const UserError*>(&error) != nullptr;
    group.all_gather(std::string(error.what()) +
                     (is_user_error ? kStatusUserError : kStatusInternalError));
    throw;
  }
  all_gather_checked(group, "");
} catch (const CollectiveFailure& failure) {
  std::rethrow_exception(failure.error);
}

}  // namespace tandem::distributed
