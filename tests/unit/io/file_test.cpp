#include "tandem/io/file.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "support/files.h"
#include "tandem/io/direct_io_writer.h"
#include "tandem/io/hash.h"

namespace tandem::io {
namespace {

using testing::throws_user_error;

class Files : public ::testing::Test {
 protected:
  testing::TempDirectory directory;
  Path path = directory.path() / "file";
};

TEST_F(Files, ReadAndMapWhatWasWritten) {
  for (const std::string& bytes : {std::string(100'000, '\0') + "end", std::string()}) {
    write_file(path, bytes);
    EXPECT_EQ(read_file(path), bytes);
    EXPECT_EQ(MappedFile(path).bytes(), bytes);
  }
}

TEST_F(Files, DirectIoWriterWritesAcrossBlocks) {
  for (const size_t size : {0, 5, 4 << 20, (9 << 20) + 3}) {
    std::string bytes(size, '\0');
    for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(i % 251);
    DirectIoWriter writer(path);
    writer.write(std::string_view(bytes).substr(0, size / 3));
    writer.write(std::string_view(bytes).substr(size / 3));
    writer.finish();
    EXPECT_TRUE(MappedFile(path).bytes() == bytes);
  }
}

TEST_F(Files, ErrorsNameInvalidPaths) {
  EXPECT_THAT([&] { read_file(path); }, throws_user_error(path.string() + ": No such file"));
  EXPECT_THAT([&] { read_file(directory.path()); }, throws_user_error("Is a directory"));
  EXPECT_THAT([&] { return MappedFile(directory.path()); }, throws_user_error("Is a directory"));
  write_file(path, "12345");
  EXPECT_THAT([&] { make_directories(path / "below"); },
              throws_user_error("cannot create the directory"));
  EXPECT_EQ(read_file(path, 5), "12345");
  EXPECT_THAT([&] { read_file(path, 4); }, throws_user_error("the limit"));
}

TEST_F(Files, FailedWriteLeavesNoPartialFile) {
  directory.write("file/inside", "kept");
  EXPECT_THAT([&] { write_file(path, "new"); }, throws_user_error(path.string()));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory.path()), {}), 1);
  EXPECT_EQ(read_file(path / "inside"), "kept");
}

TEST_F(Files, FullDeviceIsNotAUserError) {
  EXPECT_THROW(File("/dev/full", O_WRONLY).write("x"), std::system_error);
}

TEST_F(Files, LockIsReleasedWithItsFile) {
  File second = File::create(path);
  {
    File first = File::create(path);
    EXPECT_TRUE(first.lock(/*wait=*/false));
    EXPECT_FALSE(second.lock(/*wait=*/false));
  }
  EXPECT_TRUE(second.lock(/*wait=*/false));
}

TEST(Json, AcceptsABomAndLimitsNesting) {
  EXPECT_EQ(parse_json("\xEF\xBB\xBF{\r\n\"a\": 1}\r\n", "f")["a"], 1);
  EXPECT_THAT([] { parse_json("{", "f"); }, throws_user_error("f is not valid JSON"));
  const auto parse_nested = [](size_t depth, const std::string& inside) {
    return parse_json(std::string(depth, '[') + inside + std::string(depth, ']'), "f");
  };
  EXPECT_TRUE(parse_nested(64, R"("[\"[{")").is_array());
  EXPECT_THAT([&] { parse_nested(64, R"("]\\", [])"); }, throws_user_error("deeper than 64"));
}

// The digests are those of xxhsum -H2.
TEST(Hash, IsXxh128HoweverTheBytesAreSplit) {
  EXPECT_EQ(Hash().to_hex(), "99aa06d3014798d86001c324468d497f");
  EXPECT_EQ(Hash().add("a").add("").add("bc").to_hex(), "06b05ab6733a618578af5f94892f3950");
}

}  // namespace
}  // namespace tandem::io
