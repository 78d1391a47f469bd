#pragma once

#include <cstdlib>
#include <memory>
#include <string_view>

#include "tandem/io/file.h"

namespace tandem::io {

// Writes a large new file with O_DIRECT, where the file system supports it. Writing a checkpoint
// through the page cache costs several times the CPU time, and evicts the token data.
class DirectIoWriter {
 public:
  explicit DirectIoWriter(const Path& path);

  void write(std::string_view bytes);
  // Flushes the buffer and syncs the file. Without this call, the file is truncated.
  void finish();

 private:
  void flush();

  File file_;
  std::unique_ptr<char, void (*)(void*)> block_;
  size_t buffered_size_ = 0;
};

}  // namespace tandem::io
