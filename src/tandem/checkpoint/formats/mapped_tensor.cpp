#include "tandem/checkpoint/formats/mapped_tensor.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "tandem/core/error.h"

namespace tandem::checkpoint {

static_assert(std::endian::native == std::endian::little, "tensor files are little-endian");

MappedFilePtr map_weights(const io::Path& path) {
  MappedFilePtr file = std::make_shared<io::MappedFile>(path);
  if (file->bytes().starts_with("version https://git-lfs")) {
    throw UserError("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its directory",
                    path.string());
  }
  return file;
}

std::string_view read_bytes(std::string_view& bytes, uint64_t count) {
  if (count > bytes.size()) throw ParseError("it is truncated");
  const std::string_view result = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return result;
}

uint64_t read_uint(std::string_view& bytes, size_t count) {
  uint64_t number = 0;
  std::memcpy(&number, read_bytes(bytes, count).data(), count);
  return number;
}

int64_t count_elements(const std::vector<int64_t>& shape) {
  if (shape.size() > kMaxDimensions) {
    throw ParseError(std::format("a tensor has over {} dimensions", kMaxDimensions));
  }
  // An empty tensor has strides too, so sizes of 0 must not hide an overflow.
  int64_t max_size = int64_t{1} << 56, count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > max_size) throw ParseError("a tensor has an impossible shape");
    max_size /= std::max<int64_t>(size, 1);
    count *= size;
  }
  return count;
}

at::Tensor make_flat_tensor(const MappedFilePtr& file, std::string_view bytes,
                            at::ScalarType type) {
  const size_t element_size = c10::elementSize(type);
  const auto count = static_cast<int64_t>(bytes.size() / element_size);
  if (count == 0) return at::empty({0}, type);
  if (reinterpret_cast<uintptr_t>(bytes.data()) % element_size == 0) {
    return at::from_blob(const_cast<char*>(bytes.data()), {count}, [file](void*) {}, type);
  }
  at::Tensor copy = at::empty({count}, type);
  std::memcpy(copy.data_ptr(), bytes.data(), copy.nbytes());
  return copy;
}

}  // namespace tandem::checkpoint
