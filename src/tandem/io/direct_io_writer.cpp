#include "tandem/io/direct_io_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace tandem::io {
namespace {

constexpr size_t kAlignment = 4096, kDirectIoBlockSize = 4 << 20;

}  // namespace

DirectIoWriter::DirectIoWriter(const Path& path)
    : file_(File::create(path)),
      block_(static_cast<char*>(std::aligned_alloc(kAlignment, kDirectIoBlockSize)), std::free) {
  if (block_ == nullptr) throw std::bad_alloc();
}

void DirectIoWriter::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t count =
        bytes.copy(block_.get() + buffered_size_, kDirectIoBlockSize - buffered_size_);
    bytes.remove_prefix(count);
    buffered_size_ += count;
    if (buffered_size_ == kDirectIoBlockSize) flush();
  }
}

// Bytes that the direct write did not write, for any reason, go through a buffered write, which
// reports a real error.
void DirectIoWriter::flush() {
  std::string_view remaining(block_.get(), std::exchange(buffered_size_, 0));
  const int descriptor = file_.descriptor();
  if (remaining.size() == kDirectIoBlockSize && ::fcntl(descriptor, F_SETFL, O_DIRECT) == 0) {
    remaining.remove_prefix(
        std::max<ssize_t>(::write(descriptor, remaining.data(), remaining.size()), 0));
    ::fcntl(descriptor, F_SETFL, 0);
  }
  file_.write(remaining);
}

void DirectIoWriter::finish() {
  flush();
  file_.sync();
}

}  // namespace tandem::io
