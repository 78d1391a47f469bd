#include "tandem/checkpoint/bucket_lease.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <fstream>
#include <random>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/io/run_files.h"

namespace tandem::checkpoint {
namespace {

constexpr std::chrono::seconds kRenewalInterval(3), kLeaseDuration(30);

// Equal for processes that see the same process ids; empty if unknown.
std::string get_pid_namespace() {
  std::string boot_id;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot_id);
  std::error_code error;
  const io::Path name = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return boot_id.empty() || error ? "" : boot_id + name.string();
}

// Empty if the object is absent, or was written by version 0.2, which had no lease.
nlohmann::json parse_lock_object(const std::optional<std::string>& text) {
  const auto lock = nlohmann::json::parse(text.value_or(""), nullptr, /*allow_exceptions=*/false);
  return lock.is_object() ? lock : nlohmann::json::object();
}

bool may_have_live_owner(const std::optional<std::string>& text) {
  const nlohmann::json lock = parse_lock_object(text);
  if (lock.value("released", true)) return false;
  const std::string pid_namespace = get_pid_namespace();
  if (pid_namespace.empty() || lock.value("pid_namespace", "") != pid_namespace) return true;
  return ::kill(lock.value("pid", 0), 0) == 0 || errno != ESRCH;
}

[[noreturn]] void throw_prefix_in_use(const io::Bucket& bucket) {
  throw UserError("another run is using {}; stop it, or choose another output", bucket.url());
}

}  // namespace

BucketLease::~BucketLease() {
  if (!renewal_thread_.joinable()) return;
  renewal_thread_.request_stop();
  renewal_thread_.join();
  try {
    if (is_owner()) write_lock_object(/*released=*/true);
  } catch (const std::exception& error) {
    spdlog::warn("cannot release {}: {}", bucket_.url(), error.what());
  }
}

void BucketLease::wait_until_available() {
  const auto initial = bucket_.read(io::kRunLockFile);
  if (initial == expired_lock_ || !may_have_live_owner(initial)) return;
  spdlog::info("waiting up to {} s to see whether another run still uses {}",
               kLeaseDuration.count(), bucket_.url());
  const auto deadline = std::chrono::steady_clock::now() + kLeaseDuration;
  while (std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    const auto current = bucket_.read(io::kRunLockFile);
    if (!may_have_live_owner(current)) return;
    if (current != initial) throw_prefix_in_use(bucket_);
  }
  expired_lock_ = initial;
}

void BucketLease::acquire() {
  wait_until_available();
  std::random_device device;
  token_ = std::format("{:08x}{:08x}", device(), device());
  write_lock_object(/*released=*/false);
  // Arrow has no conditional writes. Of two runs that start together the later write wins, and the
  // other run stops here or before its next write.
  if (!is_owner()) throw_prefix_in_use(bucket_);
  renewal_thread_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex sleep_mutex;
    std::unique_lock lock(sleep_mutex);
    std::condition_variable_any never_notified;
    while (!never_notified.wait_for(lock, stop, kRenewalInterval,
                                    [&] { return stop.stop_requested(); })) {
      try {
        if (!is_owner()) return;
        write_lock_object(/*released=*/false);
      } catch (const std::exception& error) {
        spdlog::warn("cannot renew the lease on {}: {}", bucket_.url(), error.what());
      }
    }
  });
}

void BucketLease::verify_ownership() const {
  if (is_owner()) return;
  throw std::runtime_error(
      std::format("another run has taken over {}, so this one stops", bucket_.url()));
}

bool BucketLease::is_owner() const {
  const std::scoped_lock lock(mutex_);
  return parse_lock_object(bucket_.read(io::kRunLockFile)).value("token", "") == token_;
}

void BucketLease::write_lock_object(bool released) {
  const std::scoped_lock lock(mutex_);
  const nlohmann::json object = {{"token", token_},
                                 {"renewal_count", renewal_count_++},
                                 {"released", released},
                                 {"pid", ::getpid()},
                                 {"pid_namespace", get_pid_namespace()}};
  bucket_.write(io::kRunLockFile, object.dump() + "\n");
}

}  // namespace tandem::checkpoint
