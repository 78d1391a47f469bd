#pragma once

#include <functional>
#include <string>

#include "tandem/io/file.h"

namespace tandem::io {

enum class Compression { kNone, kGzip, kZlib, kZstd };

// Detects gzip and zstd by their magic bytes, since browsers decompress downloads without renaming
// them. A pipe cannot be peeked, and is treated as uncompressed.
Compression detect_compression(const Path& path);

// Reads a file from start to end, decompressing it.
class DecompressingReader {
 public:
  explicit DecompressingReader(const Path& path)
      : DecompressingReader(path, detect_compression(path)) {}
  DecompressingReader(const Path& path, Compression compression);

  // Appends `size` bytes, or fewer at the end of the file. Returns the number appended.
  size_t append_to(std::string& bytes, size_t size);

 private:
  // Returns 0 only at the end.
  std::function<size_t(char* bytes, size_t size)> read_some_;
};

}  // namespace tandem::io
