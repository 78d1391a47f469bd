#include "tandem/io/http/download.h"

#include "support/files.h"
#include "unit/io/mock_server.h"

namespace tandem::io {
namespace {

#if TANDEM_CURL
using testing::Request;
using testing::Response;

TEST(Download, CancellationKeepsThePartialFile) {
  ::setenv("no_proxy", "*", /*overwrite=*/1);
  const testing::TempDirectory directory;
  const Path path = directory.path() / "file";
  testing::MockServer server([](const Request& request) {
    if (!request.headers.contains("Range")) return Response{200, "abcdef", {}, 4, /*stall=*/true};
    return Response{206, "ef", {{"Content-Range", "bytes 4-5/6"}}};
  });

  std::jthread download_thread([&](const std::stop_token& stop) {
    EXPECT_THROW(download_once({.url = server.url(), .timeout = 3600, .stop = stop}, "file", path),
                 HttpError);
  });
  for (std::error_code error; std::filesystem::file_size(path.native() + ".partial", error) != 4;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  download_thread.request_stop();
  download_thread.join();
  EXPECT_FALSE(std::filesystem::exists(path));

  download_once({.url = server.url()}, "file", path);
  EXPECT_EQ(read_file(path), "abcdef");
}
#endif

}  // namespace
}  // namespace tandem::io
