#include "tandem/distributed/backends/mpi_transport.h"

#include "tandem/core/error.h"
#include "tandem/distributed/backends/mpi_library.h"

#if TANDEM_MPI
#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "tandem/distributed/cpu_affinity.h"
#include "tandem/io/file.h"

// A function or object of the library, looked up once.
#define LOADED(name)                                     \
  ([] {                                                  \
    static void* const address = get_mpi_symbol(#name);  \
    return reinterpret_cast<decltype(&(name))>(address); \
  }())
// Handles such as MPI_COMM_WORLD are the addresses of such objects.
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) reinterpret_cast<type>(LOADED(global))

namespace tandem::distributed {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kControlTag = 16;  // data messages use the tags below it
// MPI counts are 32-bit. Chunks this small also let the watchdog see that a slow link is alive.
constexpr int64_t kChunkBytes = int64_t{16} << 20;

void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  LOADED(MPI_Error_string)(code, text, &length);
  throw TransportError(std::format("a message between ranks failed: {}", text));
}

template <typename T>
std::vector<T> all_gather_mpi(const T& local_value, MPI_Comm communicator) {
  int size = 0;
  check_mpi(LOADED(MPI_Comm_size)(communicator, &size));
  std::vector<T> gathered(size);
  check_mpi(LOADED(MPI_Allgather)(&local_value, sizeof local_value, MPI_BYTE, gathered.data(),
                                  sizeof local_value, MPI_BYTE, communicator));
  return gathered;
}

// The MPI requests of one `batch_isend_irecv` call.
struct Requests {
  std::vector<MPI_Request> handles;
  std::vector<int> sources;  // of the receives, which come first
  int64_t pending_count = 0;
  int error = MPI_SUCCESS;
};

// MPI makes progress only during calls into it, so a progress thread polls whenever transfers are
// active and no caller is waiting for them. All MPI calls hold `mutex_`.
class MpiNetwork final : public Network {
 public:
  MpiNetwork();

  int rank() const override { return rank_; }
  int size() const override { return std::ssize(hosts_); }
  int local_rank() const override { return local_rank_; }
  int local_size() const override { return std::ssize(local_cpus_); }
  const std::string& host(int rank) const override { return hosts_[rank]; }
  const std::vector<std::vector<int>>& local_cpus() const override { return local_cpus_; }

  std::unique_ptr<Work> batch_isend_irecv(int tag, const std::vector<Message>& sends,
                                          const std::vector<Message>& receives) override;
  void send_control_message(ControlMessage message) override;
  std::optional<ControlMessage> poll_control_message() override;
  int64_t get_received_count(int peer) override;
  void close() override;

 private:
  class MpiWork;

  void discover_local_ranks();
  void poll_requests(Requests& requests);
  void run_progress_loop(const std::stop_token& stop);

  int rank_ = 0, local_rank_ = 0;
  std::vector<std::string> hosts_;
  std::vector<std::vector<int>> local_cpus_;
  Clock::duration spin_duration_{};  // how long `wait` polls before it starts to sleep

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::list<Requests*> active_requests_;
  std::list<std::pair<MPI_Request, std::string>> pending_control_messages_;  // not yet sent
  std::vector<int64_t> received_counts_;
  std::vector<int> completed_indices_;
  std::jthread progress_thread_;
};

class MpiNetwork::MpiWork final : public Work {
 public:
  explicit MpiWork(MpiNetwork& mpi) : mpi_(mpi) {}

  // An exception may destroy this object while transfers are active. Pending receives are canceled,
  // so that they do not write to freed memory.
  ~MpiWork() override {
    const std::scoped_lock lock(mpi_.mutex_);
    mpi_.active_requests_.remove(&requests);
    for (size_t i = 0; i < requests.sources.size(); ++i) {
      if (requests.handles[i] != MPI_REQUEST_NULL) LOADED(MPI_Cancel)(&requests.handles[i]);
    }
  }

  bool is_completed() override {
    const std::scoped_lock lock(mpi_.mutex_);
    mpi_.poll_requests(requests);
    check_mpi(requests.error);
    return requests.pending_count == 0;
  }

  void wait() override {
    const Clock::time_point start = Clock::now();
    while (!is_completed()) {
      const Clock::duration waited = Clock::now() - start;
      if (waited < mpi_.spin_duration_) {
        std::this_thread::yield();
      } else {
        // Sleeping adds at most a small fraction to the wait.
        std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 256, 10us, 1ms));
      }
    }
  }

  Requests requests;

 private:
  MpiNetwork& mpi_;
};

MpiNetwork::MpiNetwork() {
  // Probing for networks takes most of a second, and ranks on one host need none.
  const auto local = io::get_env("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (local && local == io::get_env("OMPI_COMM_WORLD_SIZE")) {
    ::setenv("OMPI_MCA_pml", "ob1", /*replace=*/0);
    ::setenv("OMPI_MCA_btl", "self,sm", /*replace=*/0);
  }
  // Otherwise the progress thread would yield its core while it holds `mutex_`.
  ::setenv("OMPI_MCA_mpi_yield_when_idle", "0", /*replace=*/0);
  // A broken connection aborts this rank. The delay lets the launcher first detect which rank died,
  // so that it can name it.
  ::setenv("OMPI_MCA_opal_abort_delay", "2", /*replace=*/0);
  int provided = 0;
  check_mpi(LOADED(MPI_Init_thread)(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
  if (provided < MPI_THREAD_SERIALIZED) throw UserError("this MPI was built without threads");
  check_mpi(LOADED(MPI_Comm_set_errhandler)(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
  check_mpi(LOADED(MPI_Comm_rank)(MPI_COMM_WORLD, &rank_));

  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), HOST_NAME_MAX);
  for (const auto& host : all_gather_mpi(name, MPI_COMM_WORLD)) hosts_.emplace_back(host.data());
  received_counts_.resize(hosts_.size());
  discover_local_ranks();
  progress_thread_ = std::jthread([this](const std::stop_token& stop) { run_progress_loop(stop); });
}

void MpiNetwork::discover_local_ranks() {
  MPI_Comm local = MPI_COMM_NULL;
  check_mpi(LOADED(MPI_Comm_split_type)(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL,
                                        &local));
  check_mpi(LOADED(MPI_Comm_rank)(local, &local_rank_));
  cpu_set_t local_mask{}, union_mask{};
  ::sched_getaffinity(0, sizeof local_mask, &local_mask);
  for (const cpu_set_t& mask : all_gather_mpi(local_mask, local)) {
    CPU_OR(&union_mask, &union_mask, &mask);
    std::vector<int>& cpus = local_cpus_.emplace_back();
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
    }
  }
  check_mpi(LOADED(MPI_Comm_free)(&local));
  // If cores are oversubscribed, polling takes CPU time from the rank that is being waited for.
  const double cpus =
      std::min<double>(CPU_COUNT(&union_mask), read_cpu_quota().value_or(CPU_SETSIZE));
  spin_duration_ = std::ssize(local_cpus_) <= cpus ? 50ms : 50us;
}

std::unique_ptr<Work> MpiNetwork::batch_isend_irecv(int tag, const std::vector<Message>& sends,
                                                    const std::vector<Message>& receives) {
  if (tag < 0 || tag >= kControlTag) throw std::logic_error("the message tag is out of range");
  auto work = std::make_unique<MpiWork>(*this);
  Requests& requests = work->requests;
  const auto start = [&](const std::vector<Message>& messages, auto call, bool is_receive) {
    for (const Message& message : messages) {
      for (int64_t offset = 0; offset < message.bytes; offset += kChunkBytes) {
        MPI_Request& handle = requests.handles.emplace_back(MPI_REQUEST_NULL);
        if (is_receive) requests.sources.push_back(message.peer);
        check_mpi(call(static_cast<char*>(message.data) + offset,
                       std::min(kChunkBytes, message.bytes - offset), MPI_BYTE, message.peer, tag,
                       MPI_COMM_WORLD, &handle));
      }
    }
  };
  const std::scoped_lock lock(mutex_);
  start(receives, LOADED(MPI_Irecv), true);
  start(sends, LOADED(MPI_Isend), false);
  requests.pending_count = std::ssize(requests.handles);
  active_requests_.push_back(&requests);
  posted_.notify_one();
  return work;
}

void MpiNetwork::poll_requests(Requests& requests) {
  if (requests.pending_count == 0 || requests.error != MPI_SUCCESS) return;
  completed_indices_.resize(requests.handles.size());
  int count = 0;
  requests.error = LOADED(MPI_Testsome)(std::ssize(requests.handles), requests.handles.data(),
                                        &count, completed_indices_.data(), MPI_STATUSES_IGNORE);
  for (int i = 0; i < count; ++i) {
    if (completed_indices_[i] < std::ssize(requests.sources))
      ++received_counts_[requests.sources[completed_indices_[i]]];
  }
  requests.pending_count -= count;
}

void MpiNetwork::run_progress_loop(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return !active_requests_.empty(); }) &&
         !stop.stop_requested()) {
    // A socket's buffer does not drain during this sleep, and an idle poll takes microseconds.
    lock.unlock();
    std::this_thread::sleep_for(1ms);
    lock.lock();
    std::erase_if(active_requests_, [&](Requests* requests) {
      poll_requests(*requests);
      return requests->pending_count == 0 || requests->error != MPI_SUCCESS;
    });
  }
}

void MpiNetwork::send_control_message(ControlMessage message) {
  const std::scoped_lock lock(mutex_);
  auto& [handle, text] =
      pending_control_messages_.emplace_back(MPI_REQUEST_NULL, std::move(message.text));
  check_mpi(LOADED(MPI_Isend)(text.data(), std::ssize(text), MPI_BYTE, message.peer, kControlTag,
                              MPI_COMM_WORLD, &handle));
}

std::optional<Network::ControlMessage> MpiNetwork::poll_control_message() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(pending_control_messages_, [](auto& message) {
    int sent = 0;
    check_mpi(LOADED(MPI_Test)(&message.first, &sent, MPI_STATUS_IGNORE));
    return sent != 0;
  });
  int found = 0, bytes = 0;
  MPI_Status status;
  // A probe that finds nothing reads from the network, and only the next probe sees what was read.
  for (int attempt = 0; attempt < 2 && found == 0; ++attempt) {
    check_mpi(LOADED(MPI_Iprobe)(MPI_ANY_SOURCE, kControlTag, MPI_COMM_WORLD, &found, &status));
  }
  if (found == 0) return std::nullopt;
  check_mpi(LOADED(MPI_Get_count)(&status, MPI_BYTE, &bytes));
  ControlMessage message{status.MPI_SOURCE, std::string(bytes, '\0')};
  check_mpi(LOADED(MPI_Recv)(message.text.data(), bytes, MPI_BYTE, message.peer, kControlTag,
                             MPI_COMM_WORLD, MPI_STATUS_IGNORE));
  ++received_counts_[message.peer];
  return message;
}

int64_t MpiNetwork::get_received_count(int peer) {
  const std::scoped_lock lock(mutex_);
  return received_counts_[peer];
}

void MpiNetwork::close() {
  progress_thread_ = {};
  LOADED(MPI_Finalize)();
}

}  // namespace

std::unique_ptr<Network> connect_network() { return std::make_unique<MpiNetwork>(); }

}  // namespace tandem::distributed
#else
std::unique_ptr<tandem::distributed::Network> tandem::distributed::connect_network() {
  throw_mpi_unsupported();
}
#endif
