#include "tandem/io/decompressing_reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>

#if TANDEM_ARROW
#include <arrow/io/compressed.h>
#include <arrow/io/file.h>
#include <arrow/result.h>
#include <arrow/util/compression.h>
#endif

#include "tandem/core/error.h"

namespace tandem::io {
namespace {

using ReadFunction = std::function<size_t(char*, size_t)>;

#if TANDEM_ARROW
ReadFunction make_decompressor(const Path& path, const std::string& compression) {
  const auto unwrap_result = [path, compression](auto result) {
    if (result.ok()) return std::move(result).ValueUnsafe();
    throw UserError("{} cannot be read as {} ({}); is it corrupt or truncated?", path.string(),
                    compression, result.status().message());
  };
  // Arrow's gzip decompressor also accepts a zlib header.
  const std::shared_ptr codec = unwrap_result(arrow::util::Codec::Create(
      compression == "zstd" ? arrow::Compression::ZSTD : arrow::Compression::GZIP));
  const auto stream = unwrap_result(arrow::io::CompressedInputStream::Make(
      codec.get(), unwrap_result(arrow::io::ReadableFile::Open(path))));
  // The stream borrows the codec.
  return [unwrap_result, codec, stream](char* bytes, size_t size) {
    return unwrap_result(stream->Read(static_cast<int64_t>(size), bytes));
  };
}
#else
ReadFunction make_decompressor(const Path& path, const std::string& compression) {
  throw UserError("{} is compressed with {}; decompress it, or build with TANDEM_ARROW=ON",
                  path.string(), compression);
}
#endif

}  // namespace

Compression detect_compression(const Path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return Compression::kNone;
  std::string magic;
  DecompressingReader(path, Compression::kNone).append_to(magic, 4);
  if (magic.starts_with("\x1F\x8B")) return Compression::kGzip;
  // The second is the skippable frame with which pzstd starts a file.
  const bool is_zstd = magic == "\x28\xB5\x2F\xFD" || magic == "\x50\x2A\x4D\x18";
  return is_zstd ? Compression::kZstd : Compression::kNone;
}

DecompressingReader::DecompressingReader(const Path& path, Compression compression) {
  const auto file = std::make_shared<File>(path, O_RDONLY);
  if (std::filesystem::is_directory(path)) {
    throw UserError("{} is a directory; specify a file", path.string());
  }
  if (compression != Compression::kNone) {
    constexpr const char* kNames[] = {"", "gzip", "zlib", "zstd"};
    read_some_ = make_decompressor(path, kNames[static_cast<int>(compression)]);
    return;
  }
  read_some_ = [file, path](char* bytes, size_t size) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(file->descriptor(), bytes, size));
    if (count >= 0) return count;
    throw std::system_error(errno, std::generic_category(), "cannot read " + path.string());
  };
}

size_t DecompressingReader::append_to(std::string& bytes, size_t size) {
  const size_t start = bytes.size();
  bytes.resize(start + size);
  size_t bytes_read = 0;
  while (bytes_read < size) {
    const size_t count = read_some_(&bytes[start + bytes_read], size - bytes_read);
    if (count == 0) break;
    bytes_read += count;
  }
  bytes.resize(start + bytes_read);
  return bytes_read;
}

}  // namespace tandem::io
