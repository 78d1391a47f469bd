#pragma once

#include <gtest/gtest.h>

#include <string>

#include "support/files.h"
#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/core/random.h"

namespace tandem::testing {

inline std::string to_little_endian(uint64_t number, size_t size) {
  return std::string(reinterpret_cast<const char*>(&number), size);
}

inline void expect_tensors_equal(const checkpoint::TensorMap& actual,
                                 const checkpoint::TensorMap& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_EQ(actual.at(name).scalar_type(), tensor.scalar_type()) << name;
    EXPECT_TRUE(actual.at(name).equal(tensor)) << name;
  }
}

// Every truncation of `bytes` must be rejected. With a few bytes changed, the file must be rejected
// or yield tensors that are within the bounds of their storage.
inline void expect_corruption_handled(const std::string& bytes,
                                      checkpoint::TensorMap (*read)(const io::Path&)) {
  const TempDirectory directory;
  const auto try_read = [&](std::string_view corrupted) {
    // A new file each time, since rewriting one makes some file systems flush it.
    std::filesystem::remove(directory.path() / "corrupted");
    try {
      for (const auto& [name, tensor] : read(directory.write("corrupted", corrupted))) {
        int64_t last = tensor.storage_offset();
        for (int axis = 0; axis < tensor.dim(); ++axis) {
          last += (tensor.size(axis) - 1) * tensor.stride(axis);
        }
        EXPECT_TRUE(tensor.numel() == 0 || last * tensor.itemsize() < tensor.storage().nbytes());
        EXPECT_LE(tensor.storage().nbytes(), corrupted.size());
      }
      return true;
    } catch (const UserError& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr(directory.path().string()));
      return false;
    }
  };
  ASSERT_TRUE(try_read(bytes));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(try_read(std::string_view(bytes).substr(0, size))) << size;
  }
  for (uint64_t trial = 0; trial < 2000; ++trial) {
    const RandomKey key = RandomKey(7) / trial;
    std::string corrupted = bytes;
    for (uint64_t i = 0; i <= trial % 3; ++i) {
      const RandomKey edit = key / i;
      // Bytes from elsewhere in the file are the most likely to parse as valid content.
      const char values[] = {static_cast<char>(edit.bits(0)),
                             bytes[edit.uniform_int(0, bytes.size())], '\0', '\xff'};
      corrupted[edit.uniform_int(1, bytes.size())] = values[edit.uniform_int(2, 4)];
    }
    try_read(corrupted);
  }
}

}  // namespace tandem::testing
