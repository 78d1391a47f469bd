// A preloaded library that logs each write, sync and rename under the directory $FAULT_DIRECTORY to
// the file $FAULT_LOG. Call number $FAULT_AT fails or, with $FAULT_KILLS, kills the process.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

std::string get_descriptor_path(int descriptor) {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), error);
}

bool inject_fault(const char* call, const std::string& path) {
  static std::atomic<int> count = 0;
  if (!path.starts_with(std::getenv("FAULT_DIRECTORY"))) return false;
  if (std::FILE* log = std::fopen(std::getenv("FAULT_LOG"), "a")) {
    std::fputs((call + (" " + path) + "\n").c_str(), log);
    std::fclose(log);
  }
  if (++count != std::stoi(std::getenv("FAULT_AT"))) return false;
  if (std::getenv("FAULT_KILLS") != nullptr) std::raise(SIGKILL);
  errno = EIO;
  return true;
}

template <typename Function>
Function* find_next_symbol(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" {

ssize_t write(int descriptor, const void* bytes, size_t size) {
  if (inject_fault("write", get_descriptor_path(descriptor))) return -1;
  return find_next_symbol<ssize_t(int, const void*, size_t)>("write")(descriptor, bytes, size);
}

int fsync(int descriptor) {
  return inject_fault("sync", get_descriptor_path(descriptor))
             ? -1
             : find_next_symbol<int(int)>("fsync")(descriptor);
}

int rename(const char* from, const char* to) noexcept {
  return inject_fault("rename", from)
             ? -1
             : find_next_symbol<int(const char*, const char*)>("rename")(from, to);
}
}
