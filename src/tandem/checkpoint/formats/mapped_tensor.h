// Helpers common to the tensor file readers.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "tandem/core/error.h"
#include "tandem/io/file.h"

namespace tandem::checkpoint {

constexpr size_t kMaxDimensions = 16;

using MappedFilePtr = std::shared_ptr<const io::MappedFile>;

// Memory-maps `path`. Throws UserError if it is a Git LFS pointer.
MappedFilePtr map_weights(const io::Path& path);

// Removes the first `count` bytes from `bytes` and returns them.
std::string_view read_bytes(std::string_view& bytes, uint64_t count);

// Like `read_bytes`, but decodes an unsigned little-endian integer; `count` is at most 8.
uint64_t read_uint(std::string_view& bytes, size_t count);

// The number of elements in `shape`. Throws ParseError if its strides or byte size could overflow.
int64_t count_elements(const std::vector<int64_t>& shape);

// `bytes`, a part of `file`, as a flat tensor: a view if they are aligned for `type`, else a copy.
at::Tensor make_flat_tensor(const MappedFilePtr& file, std::string_view bytes, at::ScalarType type);

}  // namespace tandem::checkpoint
