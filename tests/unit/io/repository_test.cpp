#include "tandem/io/repository.h"

#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <future>

#include "support/files.h"
#include "tandem/io/hash.h"
#include "unit/io/mock_server.h"

namespace tandem::io {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;
using testing::Request;
using testing::Response;
using testing::throws_user_error;

const std::string kCommit(40, 'a'), kWeights = "0123456789abcdefghij";

// A mock hub that serves the model `owner/model`, and an empty home directory.
class Hub : public ::testing::Test {
 protected:
  Hub() {
    for (const char* name :
         {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_TOKEN",
          "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN",
          "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_ETAG_TIMEOUT",
          "HF_HUB_DOWNLOAD_TIMEOUT", "HF_PROFILE", "HF_OIDC_RESOURCE"}) {
      ::unsetenv(name);
    }
    set_env("HOME", home.path());
    set_env("HF_ENDPOINT", server.url() + "/");
    set_env("no_proxy", "*");
    spdlog::default_logger()->sinks() = {std::make_shared<spdlog::sinks::ostream_sink_mt>(log)};
  }
  ~Hub() override { spdlog::default_logger()->sinks().clear(); }

  static void set_env(const char* name, const std::string& value) {
    ::setenv(name, value.c_str(), 1);
  }

  static std::string fetch(const std::string& name = "owner/model") {
    return read_file(Repository(name).get("weights"));
  }

  static bool is_download(const Request& request) { return request.method == "GET"; }

  Response handle_request(const Request& request) const {
    if (request.path.ends_with("/other")) {
      return {404, "", {{"X-Error-Code", "EntryNotFound"}, {"X-Repo-Commit", commit}}};
    }
    const std::string body = request.path.ends_with("/weights") ? kWeights : request.path;
    Response response{200,
                      body,
                      {{"ETag", "W/\"" + Hash().add(body).to_hex() + "\""},
                       {"X-Repo-Commit", request.path.contains(kCommit) ? kCommit : commit}}};
    if (request.headers.contains("Range")) {
      const size_t offset = std::stoul(request.headers.at("Range").substr(6));
      response.status = 206;
      response.body.erase(0, offset);
      response.headers["Content-Range"] =
          std::format("bytes {}-{}/{}", offset, body.size() - 1, body.size());
    }
    return response;
  }

  // The Range header of each download since the last call.
  std::vector<std::string> take_range_headers() {
    std::vector<std::string> found;
    for (Request& request : server.take_requests()) {
      if (is_download(request)) found.push_back(request.headers["Range"]);
    }
    return found;
  }

  testing::TempDirectory home;
  Path cache = home.path() / ".cache/huggingface/hub/models--owner--model";
  Path blob = cache / "blobs" / Hash().add(kWeights).to_hex();
  Path link = cache / "snapshots" / kCommit / "weights";
  std::string commit = kCommit;
  std::ostringstream log;
  std::function<void(const Request&, Response&)> modify_response = [](const Request&, Response&) {};
  testing::MockServer server{[this](const Request& request) {
    Response response = handle_request(request);
    modify_response(request, response);
    return response;
  }};
};

TEST_F(Hub, LocalDirectoriesNeedNoRequest) {
  const Path file = home.write("first/weights", kWeights);
  const Repository repository(file.parent_path());
  EXPECT_EQ(repository.find("weights"), file);
  EXPECT_EQ(fetch("~/first"), kWeights);
  EXPECT_FALSE(repository.find("other"));
  EXPECT_THAT([&] { repository.get("other"); }, throws_user_error("first has no other"));
  fs::create_symlink("gone", home.path() / "first/link");
  EXPECT_THAT([&] { repository.find("link"); }, throws_user_error("a broken symbolic link"));
  EXPECT_THAT([&] { fetch(file); }, throws_user_error("is a file; specify the directory"));
  EXPECT_THAT([&] { fetch("~/frist/"); },
              throws_user_error("did you mean " + file.parent_path().string()));
  EXPECT_TRUE(server.take_requests().empty());
}

TEST_F(Hub, RejectsInvalidNamesWithoutARequest) {
  for (const char* name : {"", "./absent", "a/b/c", "a b", "a--b", "a..b", "a/", "-a", "a.git",
                           "a@", "a@../b", "a@/b", "https://huggingface.co/a/b"}) {
    EXPECT_THAT([&] { fetch(name); }, throws_user_error("nor a hub id")) << name;
  }
  for (const char* file : {"", "..", "../a", "/a", "a/../../b", "a//b", "a\\b", "a\nb"}) {
    EXPECT_THAT([&] { Repository("owner/model").find(file); },
                throws_user_error("not a plain path"));
    EXPECT_THAT([&] { Repository(home.path()).find(file); }, throws_user_error("not a plain path"));
  }
  EXPECT_TRUE(server.take_requests().empty());
}

TEST_F(Hub, OfflineModeReadsOnlyTheCache) {
  set_env("HF_HUB_OFFLINE", "true");
  EXPECT_THAT([] { fetch(); }, throws_user_error("HF_HUB_OFFLINE is set"));
  home.write(cache / "refs/main", kCommit);
  home.write(link, kWeights);
  EXPECT_EQ(fetch(), kWeights);
  EXPECT_THAT([] { Repository("owner/model").get("other"); },
              throws_user_error("the cached copy of owner/model has no other"));
  EXPECT_TRUE(server.take_requests().empty());
}

TEST_F(Hub, CacheVariablesFollowPrecedenceOrder) {
  const std::pair<const char*, const char*> variables[] = {{"XDG_CACHE_HOME", "huggingface/hub"},
                                                           {"HF_HOME", "hub"},
                                                           {"HUGGINGFACE_HUB_CACHE", ""},
                                                           {"HF_HUB_CACHE", ""}};
  for (const auto& [name, subdirectory] : variables) {
    set_env(name, home.path() / name);
    home.write(Path(name) / subdirectory / link.lexically_relative(cache.parent_path()), name);
    EXPECT_EQ(fetch("owner/model@" + kCommit), name);
  }
  EXPECT_TRUE(server.take_requests().empty());
}

#if TANDEM_CURL
TEST_F(Hub, CachedModelNeedsOneRequest) {
  for (const size_t request_count : {3, 1}) {
    const Repository repository("owner/model");
    EXPECT_EQ(repository.get("weights"), link);
    EXPECT_FALSE(repository.find("other"));
    EXPECT_EQ(server.take_requests().size(), request_count);
  }
  EXPECT_EQ(fs::read_symlink(link), "../../blobs" / blob.filename());
  EXPECT_EQ(read_file(blob), kWeights);
  EXPECT_EQ(read_file(cache / "refs/main"), kCommit);
  EXPECT_TRUE(fs::exists(cache / ".no_exist" / kCommit / "other"));
  fs::remove(blob);
  EXPECT_EQ(fetch(), kWeights);
}

TEST_F(Hub, StaysOnOneCommitAndSharesBlobsWithTheNext) {
  const Repository repository("owner/model@refs/pr/1");
  repository.get("weights");
  EXPECT_EQ(server.take_requests().at(0).path, "/owner/model/resolve/refs%2Fpr%2F1/weights");
  commit = std::string(40, 'b');
  EXPECT_EQ(read_file(repository.get("a b/c#")), "/owner/model/resolve/" + kCommit + "/a%20b/c%23");
  server.take_requests();
  EXPECT_EQ(fetch("owner/model@refs/pr/1"), kWeights);
  EXPECT_TRUE(take_range_headers().empty());
  EXPECT_EQ(read_file(cache / "refs/refs/pr/1"), commit);
}

TEST_F(Hub, ResumesTruncatedAndStalledDownloads) {
  set_env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
  int download_count = 0;
  modify_response = [&](const Request& request, Response& response) {
    if (!is_download(request)) return;
    EXPECT_FALSE(fs::exists(blob));
    response.stall = ++download_count == 1;
    response.max_body_bytes = response.stall ? 0 : 8;
  };
  EXPECT_EQ(fetch(), kWeights);
  EXPECT_EQ(take_range_headers(), (std::vector<std::string>{"", "", "bytes=8-", "bytes=16-"}));
}

TEST_F(Hub, ResumesAnEarlierRunEvenIfTheServerCannot) {
  home.write(blob.string() + ".tandem.incomplete", kWeights.substr(0, 5));
  modify_response = [](const Request& request, Response& response) {
    if (is_download(request)) response = {.body = kWeights};
  };
  EXPECT_EQ(fetch(), kWeights);
  EXPECT_EQ(take_range_headers(), std::vector<std::string>{"bytes=5-"});
}

TEST_F(Hub, RetriesABusyServerUpToALimit) {
  std::vector<Response> responses{{429, "busy", {{"Retry-After", "1"}}},
                                  {429, "busy", {{"RateLimit", R"("api";r=0;t=0)"}}},
                                  {503, "busy"}};
  modify_response = [&](const Request& request, Response& response) {
    if (!is_download(request) || responses.empty()) return;
    response = responses.back();
    responses.pop_back();
  };
  EXPECT_EQ(fetch(), kWeights);
  EXPECT_THAT(log.str(), ::testing::ContainsRegex("503; .* 0.25 s.*429; .* 0 s.*429; .* 1 s"));
  for (const char* retry_after : {"0", "3600"}) {
    modify_response = [&](const Request&, Response& response) {
      response = {503, "", {{"Retry-After", retry_after}}};
    };
    EXPECT_THAT([] { fetch("owner/other"); }, throws_user_error("HTTP status 503"));
  }
}

TEST_F(Hub, DiscardsInvalidDownloads) {
  const std::pair<Response, std::string> cases[] = {
      {{200, "short"}, "announced 20 bytes and sent 5"},
      {{200, kWeights + "long"}, "announced 20 bytes"},
      {{206, kWeights, {{"Content-Range", "bytes 4-23/24"}}}, "the wrong range"},
      {{302, "", {{"Location", "/again"}}}, "redirects"}};
  for (const auto& test_case : cases) {
    modify_response = [&](const Request& request, Response& response) {
      if (is_download(request)) response = test_case.first;
    };
    EXPECT_THAT([] { fetch(); }, throws_user_error(test_case.second));
    EXPECT_FALSE(fs::exists(blob));
  }
  modify_response = [](const Request&, Response&) {};
  EXPECT_EQ(fetch(), kWeights);
}

TEST_F(Hub, ConcurrentClientsDownloadOnce) {
  std::vector<std::future<std::string>> clients(4);
  for (auto& client : clients) client = std::async(std::launch::async, [] { return fetch(); });
  for (auto& client : clients) EXPECT_EQ(client.get(), kWeights);
  EXPECT_EQ(take_range_headers().size(), 1);
}

TEST_F(Hub, TheTokenFollowsRedirectsOnlyWithinTheHub) {
  home.write(".cache/huggingface/token", "hf_secret\r\n");
  testing::MockServer storage([](const Request&) { return Response{.body = kWeights}; });
  modify_response = [&](const Request& request, Response& response) {
    response = request.path != "/renamed" ? Response{307, "", {{"Location", "/renamed"}}}
                                          : Response{302,
                                                     "moved",
                                                     {{"Location", storage.url() + "/file"},
                                                      {"X-Repo-Commit", kCommit},
                                                      {"ETag", "wrong"},
                                                      {"X-Linked-Etag", "\"linked\""},
                                                      {"X-Linked-Size", "20"}}};
  };
  EXPECT_EQ(fetch(), kWeights);
  EXPECT_TRUE(fs::exists(cache / "blobs/linked"));
  for (Request& request : server.take_requests()) {
    EXPECT_EQ(request.headers["Authorization"], "Bearer hf_secret");
  }
  const auto stored = storage.take_requests();
  ASSERT_EQ(stored.size(), 1);
  EXPECT_FALSE(stored[0].headers.contains("Authorization"));
}

TEST_F(Hub, ExplainsErrorResponsesWithoutLeakingTheToken) {
  set_env("HF_TOKEN", "hf_secret");
  const std::pair<Response, std::string> cases[] = {
      {{401, "hf_secret"}, "no such model, or hides it"},
      {{404}, "no such model with weights"},
      {{403, "", {{"X-Error-Code", "GatedRepo"}}}, "is gated"},
      {{404, "", {{"X-Error-Code", "RevisionNotFound"}}}, "no branch, tag or commit 'main'"},
      {{401, "", {{"X-Error-Message", "Invalid credentials hf_secret"}}}, "rejects the token"},
      {{200, "<html>hf_secret"}, "does not respond like the hub"}};
  for (const auto& test_case : cases) {
    modify_response = [&](const Request&, Response& response) { response = test_case.first; };
    EXPECT_THAT([] { fetch(); }, ::testing::ThrowsMessage<UserError>(::testing::AllOf(
                                     HasSubstr(test_case.second), Not(HasSubstr("hf_secret")))));
  }
  EXPECT_EQ(server.take_requests().at(0).headers.at("Authorization"), "Bearer hf_secret");
  EXPECT_FALSE(fs::exists(cache));
}

TEST_F(Hub, RejectsCommitsAndEtagsThatArePaths) {
  commit = "../" + kCommit.substr(3);
  EXPECT_THAT([] { fetch(); }, throws_user_error("does not respond like the hub"));
  commit = kCommit;
  modify_response = [](const Request&, Response& response) {
    response.headers["ETag"] = "../outside";
  };
  EXPECT_THAT([] { fetch(); }, throws_user_error("no usable ETag"));
}

TEST_F(Hub, FallsBackToTheCacheAfterOneAttempt) {
  fetch();
  server.take_requests();
  modify_response = [](const Request&, Response& response) { response = {503}; };
  const Repository repository("owner/model");
  EXPECT_EQ(repository.get("weights"), link);
  EXPECT_THAT([&] { repository.get("other"); }, throws_user_error("HTTP status 503"));
  EXPECT_EQ(server.take_requests().size(), 1);
  EXPECT_THAT(log.str(), HasSubstr("Using the cached copy of owner/model"));
}

TEST_F(Hub, Bare404IsNotCached) {
  modify_response = [](const Request& request, Response& response) {
    if (request.path.ends_with("/other")) response = {404};
  };
  const Repository repository("owner/model");
  EXPECT_FALSE(repository.find("other"));
  EXPECT_EQ(repository.get("weights"), link);
  EXPECT_THAT([&] { repository.get("other"); }, throws_user_error("owner/model has no other"));
  EXPECT_FALSE(fs::exists(cache / ".no_exist"));
  modify_response = [](const Request&, Response& response) { response = {404}; };
  EXPECT_EQ(fetch(), kWeights);
}
#else
TEST_F(Hub, ReportsThatThisBuildCannotDownload) {
  EXPECT_THAT([] { fetch(); }, throws_user_error("TANDEM_CURL=ON"));
}
#endif

}  // namespace
}  // namespace tandem::io
