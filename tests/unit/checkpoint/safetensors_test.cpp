#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "tandem/io/hash.h"
#include "unit/checkpoint/tensors.h"

namespace tandem::checkpoint {
namespace {

using testing::expect_tensors_equal;
using testing::throws_user_error;

TensorMap make_sample_tensors() {
  const at::Tensor numbers = at::arange(24, at::kFloat);
  return {{"cube", numbers.view({2, 3, 4})},
          {"transposed", numbers.view({4, 6}).t().to(at::kBFloat16)},
          {"strided \"é\"", numbers.slice(0, 1, 24, 5)},
          {"flags", numbers.slice(0, 0, 3).gt(0)},
          {"scalar", numbers[7].to(at::kLong)},
          {"empty", at::empty({3, 0}, at::kHalf)}};
}

std::string make_header_entry(const std::string& name, const std::string& shape,
                              const std::string& offsets, const std::string& type = "F32") {
  return std::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, type, shape,
                     offsets);
}

class Safetensors : public ::testing::Test {
 protected:
  TensorMap read(const std::string& entries, const std::string& data) const {
    const std::string header = "{" + entries + "}";
    return read_safetensors(
        directory.write("raw", testing::to_little_endian(header.size(), 8) + header + data));
  }

  TensorMap read_model_weights() const { return read_weights(io::Repository(directory.path())); }

  testing::TempDirectory directory;
  io::Path path = directory.path() / "model.safetensors";
};

TEST_F(Safetensors, RoundTripsAnyStridesAndOutlivesTheFile) {
  const std::string hash = write_safetensors(path, make_sample_tensors());
  EXPECT_EQ(hash, io::Hash().add(io::read_file(path)).to_hex());
  const TensorMap tensors = read_safetensors(path);
  std::filesystem::remove(path);
  expect_tensors_equal(tensors, make_sample_tensors());
  EXPECT_EQ(write_safetensors(path, tensors), hash);
}

TEST_F(Safetensors, WritesLargeTensorsCompletely) {
  const TensorMap tensors{{"long", at::arange(300'001, at::kFloat)}};
  write_safetensors(path, tensors);
  expect_tensors_equal(read_safetensors(path), tensors);
}

TEST_F(Safetensors, AlignsDataAtAnyOffset) {
  for (size_t padding = 0; padding < 4; ++padding) {
    const at::Tensor one =
        read(make_header_entry("a", "", "0,4") + std::string(padding, ' '), {"\0\0\x80\x3f", 4})
            .at("a");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(one.const_data_ptr()) % 4, 0);
    EXPECT_EQ(one.item<float>(), 1);
  }
}

TEST_F(Safetensors, ReportsEachParseError) {
  const std::pair<std::string, std::string> cases[] = {
      {make_header_entry("a", "3", "0,12"), "truncated"},
      {make_header_entry("a", "1", "0,4"), "4 bytes follow"},
      {make_header_entry("a", "1", "4,8"), "a overlaps another tensor or follows a gap"},
      {make_header_entry("a", "2", "0,8") + "," + make_header_entry("b", "1", "4,8"), "b overlaps"},
      {make_header_entry("a", "1", "0,8"), "needs 4 bytes, but its data_offsets span 8"},
      {make_header_entry("a", "2", "8,0"), "span -8"},
      {make_header_entry("a", "4294967296,4294967296", "0,0"), "impossible shape"},
      {make_header_entry("a", "0,4294967296,4294967296", "0,0"), "impossible shape"},
      {make_header_entry("a", "-2", "0,8"), "lacks a valid"},
      {make_header_entry("a", "2.0", "0,8"), "lacks a valid"},
      {make_header_entry("a", "2", "0,18446744073709551615"), "lacks a valid"},
      {make_header_entry("a", "2", "0,8", "F4"), "unsupported type F4"},
      {R"("a":1)", "lacks a valid"},
      {R"("a")", "not valid JSON"}};
  for (const auto& test_case : cases) {
    EXPECT_THAT([&] { read(test_case.first, "12345678"); }, throws_user_error(test_case.second))
        << test_case.first;
  }
  directory.write("model.safetensors", "<!DOCTYPE html>");
  EXPECT_THAT([&] { read_model_weights(); }, throws_user_error("over the limit"));
}

TEST_F(Safetensors, HandlesCorruption) {
  write_safetensors(path, make_sample_tensors());
  testing::expect_corruption_handled(io::read_file(path), read_safetensors);
}

TEST_F(Safetensors, TakePrecedenceOverPickles) {
  EXPECT_THAT([&] { read_model_weights(); },
              throws_user_error("has no model.safetensors or pytorch_model.bin"));
  directory.write("pytorch_model.bin", "version https://git-lfs.github.com/spec/v1\r\noid sha256:");
  EXPECT_THAT([&] { read_model_weights(); },
              throws_user_error("pytorch_model.bin is a Git LFS pointer"));
  write_safetensors(path, make_sample_tensors());
  expect_tensors_equal(read_model_weights(), make_sample_tensors());
}

TEST_F(Safetensors, FollowTheShardIndex) {
  const at::Tensor a = at::arange(3), b = at::arange(5);
  write_safetensors(directory.path() / "1", {{"a", a}, {"b", a}});
  write_safetensors(directory.path() / "2", {{"b", b}});
  const auto read_with_index = [&](const std::string& map) {
    directory.write("model.safetensors.index.json", R"({"weight_map": )" + map + "}");
    return read_model_weights();
  };
  expect_tensors_equal(read_with_index(R"({"a": "1", "b": "2"})"), {{"a", a}, {"b", b}});
  EXPECT_THAT([&] { read_with_index(R"({"a": "2"})"); },
              throws_user_error("puts a in 2, which lacks it"));
  EXPECT_THAT([&] { read_with_index(R"({"a": "3"})"); }, throws_user_error("has no 3"));
  EXPECT_THAT([&] { read_with_index(R"({"a": "../1"})"); }, throws_user_error("not a plain path"));
  EXPECT_THAT([&] { read_with_index(R"({"a": 1})"); }, throws_user_error("no file name for a"));
  EXPECT_THAT([&] { read_with_index("[]"); }, throws_user_error("no weight_map"));
}

}  // namespace
}  // namespace tandem::checkpoint
