#include "tandem/cli/failure.h"

#include <c10/util/Exception.h>

#include "tandem/core/error.h"
#include "tandem/distributed/backends/mpi_transport.h"
#include "tandem/io/remote.h"

namespace tandem::cli {

distributed::Failure translate_current_exception() {
  constexpr auto kOutOfMemory =
      "out of memory. Lower train.micro_batch, set train.recompute=true, or set train.memory to "
      "leave memory for other programs; a run resumes from its last checkpoint";
  try {
    throw;
  } catch (const UserError& error) {
    return {distributed::kUserErrorStatus, io::redact_urls(error.what())};
  } catch (const distributed::TransportError& error) {
    return {.message = error.what(), .is_rank_lost = true};
  } catch (const c10::OutOfMemoryError&) {
    return {.message = kOutOfMemory};
  } catch (const std::bad_alloc&) {
    return {.message = kOutOfMemory};
  } catch (const c10::Error& error) {
    return {.message = error.what_without_backtrace()};
  } catch (const std::exception& error) {
    return {.message = error.what()};
  }
}

}  // namespace tandem::cli
