// HTTP requests that retry after dropped connections and transient server errors.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::io {

// No usable response was received. The message omits the URL, which may contain credentials.
class HttpError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct HttpResponse {
  long status = 0;
  std::map<std::string, std::string> headers;  // By lower-case name.

  bool ok() const { return status / 100 == 2; }
  bool is_redirect() const { return status / 100 == 3; }
  // "" if the header is absent.
  std::string get_header(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  // A bearer token, sent only to the scheme, host and port of `url`.
  std::string token;
  // The connect and inactivity timeout, in seconds.
  int64_t timeout = 10;
  // The maximum number of consecutive retries after transient failures that delivered no new bytes.
  int max_retries = 6;
  // Once a stop is requested, the request fails within a second or so.
  std::stop_token stop;
  // Called in each attempt before the first chunk of a successful response's body.
  std::function<void(const HttpResponse&)> on_body;
  // Additional header lines, as `Name: value`.
  std::vector<std::string> headers;
};

// Receives a chunk of the body and its offset. Chunks leave no gaps, but after a retry they restart
// from offset 0 if the server cannot resume.
using HttpSink = std::function<void(int64_t offset, std::string_view bytes)>;

// The integer that `text` starts with; nullopt if there is none or it is negative.
std::optional<int64_t> parse_leading_integer(std::string_view text);

// Keeps its connections open between requests. Not thread-safe.
class HttpClient {
 public:
  // Returns a redirect to another host instead of following it.
  HttpResponse head(const HttpRequest& request);

  // Passes the body of a successful response to `sink`, which already has the first `offset` bytes.
  HttpResponse get(const HttpRequest& request, const HttpSink& sink, int64_t offset = 0);

 private:
  HttpResponse send(const HttpRequest& request, const HttpSink& sink, int64_t offset);

  std::shared_ptr<void> curl_;
};

}  // namespace tandem::io
