// These pickles are assembled by hand; tests/parity checks those that torch.save writes.
#include <ATen/ops/arange.h>
#include <caffe2/serialize/inline_container.h>

#include "unit/checkpoint/tensors.h"

namespace tandem::checkpoint {
namespace {

using namespace std::string_literals;
using testing::expect_tensors_equal;
using testing::throws_user_error;
using testing::to_little_endian;

const at::Tensor& get_storage_tensor() {
  static const at::Tensor tensor = at::arange(6, at::kFloat);
  return tensor;
}

std::string get_storage_bytes() {
  return {static_cast<const char*>(get_storage_tensor().const_data_ptr()), 24};
}

std::string encode_string(const std::string& value) {
  return "X" + to_little_endian(value.size(), 4) + value;
}
std::string encode_integer(int64_t value) { return "\x8a\x08" + to_little_endian(value, 8); }
std::string encode_pickle(const std::string& body) { return "\x80\x02" + body + "."; }

std::string encode_tuple(const std::vector<int64_t>& values) {
  std::string items;
  for (const int64_t value : values) items += encode_integer(value);
  return "(" + items + "t";
}

std::string encode_tensor(int64_t offset, const std::vector<int64_t>& shape,
                          const std::vector<int64_t>& strides, int64_t storage_size = 6) {
  return "ctorch._utils\n_rebuild_tensor_v2\n((" + encode_string("storage") +
         "ctorch\nFloatStorage\n" + encode_string("0") + encode_string("cuda:0") +
         encode_integer(storage_size) + "tQ" + encode_integer(offset) + encode_tuple(shape) +
         encode_tuple(strides) + "\x89}tR";
}

std::string encode_dict(const std::string& value) { return "}" + encode_string("w") + value + "s"; }

// An OrderedDict with attributes, a tensor under two names, and a Parameter on the same storage.
std::string encode_state_dict() {
  return "ccollections\nOrderedDict\n)R(" + encode_string("a") + encode_tensor(0, {3, 2}, {1, 3}) +
         "q\1" + encode_string("tied") + "h\1" + encode_string("b") +
         "ctorch._utils\n_rebuild_parameter\n" + encode_tensor(1, {2}, {4}) + "\x88}\x87Ru}" +
         encode_string("_metadata") + "}sb";
}

std::string make_legacy_file(const std::string& body) {
  return encode_pickle("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") +
         encode_pickle("M\xe9\x03") + encode_pickle("}") + encode_pickle(body) +
         encode_pickle("]" + encode_string("0") + "a") + to_little_endian(6, 8) +
         get_storage_bytes();
}

std::string make_zip_file(const std::string& body) {
  std::string bytes;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  writer.writeRecord("data.pkl", encode_pickle(body).data(), encode_pickle(body).size());
  writer.writeRecord("data/0", get_storage_bytes().data(), get_storage_bytes().size());
  writer.writeEndOfFile();
  return bytes;
}

class TorchFile : public ::testing::TestWithParam<std::string (*)(const std::string&)> {
 protected:
  static TensorMap read(const std::string& body) {
    const testing::TempDirectory directory;
    return read_torch_file(directory.write("pytorch_model.bin", GetParam()(body)));
  }
};

INSTANTIATE_TEST_SUITE_P(, TorchFile, ::testing::Values(make_legacy_file, make_zip_file),
                         [](const auto& test) { return test.index == 0 ? "Legacy" : "Zip"; });

TEST_P(TorchFile, ReadsViewsOfASharedStorage) {
  const TensorMap tensors = read(encode_state_dict());
  const at::Tensor a = get_storage_tensor().view({2, 3}).t();
  expect_tensors_equal(tensors,
                       {{"a", a}, {"tied", a}, {"b", get_storage_tensor().slice(0, 1, 6, 4)}});
  EXPECT_TRUE(tensors.at("a").is_alias_of(tensors.at("b")));
}

TEST_P(TorchFile, ReadsAnOrderedDictFromPython2) {
  expect_tensors_equal(
      read("ccollections\nOrderedDict\n]](U\1w" + encode_tensor(0, {6}, {1}) + "ea\x85R"),
      {{"w", get_storage_tensor()}});
}

TEST_P(TorchFile, ReportsEachParseError) {
  constexpr int64_t kHuge = int64_t{1} << 62;
  const std::pair<std::string, std::string> cases[] = {
      {"cbuiltins\nprint\n)R", "needs builtins.print, and pickled code is never run"},
      {encode_string("my.module") + encode_string("Model") + "\x93", "needs my.module.Model"},
      {encode_dict(encode_tensor(1, {6}, {1})), "w is out of bounds"},
      {encode_dict(encode_tensor(-1, {1}, {1})), "w is out of bounds"},
      {encode_dict(encode_tensor(6, {}, {})), "w is out of bounds"},
      {encode_dict(encode_tensor(5, {2}, {-1})), "w is out of bounds"},
      {encode_dict(encode_tensor(0, {5}, {kHuge})), "w is out of bounds"},
      {encode_dict(encode_tensor(0, {2, 3}, {1})), "w is out of bounds"},
      {encode_dict(encode_tensor(0, {kHuge, 4}, {0, 0})), "impossible shape"},
      {encode_dict(encode_tensor(0, {7}, {1}, 7)), "a storage has the wrong"},
      {encode_dict(encode_tensor(0, {6}, {1})) + encode_string("v") +
           encode_tensor(0, {7}, {1}, 7) + "s",
       "two types or sizes"},
      {encode_tensor(0, {6}, {1}), "no dict of tensors"},
      {encode_dict(encode_tensor(0, {6}, {1})) + "q\0"s + encode_string("loop") + "h\0s"s,
       "'loop' is not a tensor"},
      {std::string(65, '('), "nests deeper than 64"},
      {"N" + std::string(4'000'000, '\x85'), "over 4,000,000 instructions"},
      {"h\7", "lacks an earlier value"},
      {"N(\x85", "lacks a value"}};
  for (const auto& test_case : cases) {
    EXPECT_THAT([&] { read(test_case.first); }, throws_user_error(test_case.second));
  }
}

TEST_P(TorchFile, HandlesCorruption) {
  testing::expect_corruption_handled(GetParam()(encode_state_dict()), read_torch_file);
}

}  // namespace
}  // namespace tandem::checkpoint
