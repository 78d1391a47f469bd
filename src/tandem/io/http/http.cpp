#include "tandem/io/http/http.h"

#include <charconv>

#if TANDEM_CURL
#include <curl/curl.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <format>
#include <mutex>

#include "tandem/core/strings.h"
#include "tandem/io/file.h"
#endif

namespace tandem::io {

std::string HttpResponse::get_header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<int64_t> parse_leading_integer(std::string_view text) {
  int64_t number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number < 0 ? std::nullopt : std::optional(number);
}

HttpResponse HttpClient::head(const HttpRequest& request) { return send(request, nullptr, 0); }

HttpResponse HttpClient::get(const HttpRequest& request, const HttpSink& sink, int64_t offset) {
  return send(request, sink, offset);
}

#if TANDEM_CURL
namespace {

constexpr int kMaxRedirects = 10;
constexpr int64_t kMaxTimeoutSeconds = 24 * 3600;
// The hub's rate limit uses five-minute windows.
constexpr double kInitialBackoffSeconds = 0.25, kMaxBackoffSeconds = 300;
// A host that has never responded is more likely unreachable than overloaded.
constexpr int kMaxRetriesWithoutResponse = 2;

// "scheme://host:port"
std::string get_origin(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0);
  const auto get_part = [&](CURLUPart url_part) {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), url_part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) {
      throw HttpError("the URL is not of the form https://host");
    }
    return std::string(std::unique_ptr<char, void (*)(void*)>(text, curl_free).get());
  };
  return get_part(CURLUPART_SCHEME) + "://" + get_part(CURLUPART_HOST) + ":" +
         get_part(CURLUPART_PORT);
}

HttpResponse read_response(CURL* curl) {
  HttpResponse response;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
  curl_header* header = nullptr;
  while ((header = curl_easy_nextheader(curl, CURLH_HEADER, -1, header)) != nullptr) {
    response.headers[to_lower(header->name)] = header->value;
  }
  return response;
}

std::optional<int64_t> parse_integer_after(std::string_view text, std::string_view label) {
  const size_t position = text.find(label);
  return position == std::string::npos
             ? std::nullopt
             : parse_leading_integer(text.substr(position + label.size()));
}

// One attempt at a request, including its redirects.
class RequestAttempt {
 public:
  // A null `sink` makes it a HEAD request.
  RequestAttempt(CURL* curl, const HttpRequest& request, const HttpSink& sink, int64_t offset)
      : curl_(curl), request_(request), sink_(sink), offset_(offset) {
    for (const std::string& line : request.headers)
      headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  }

  CURLcode run() {
    const std::string request_origin = get_origin(request_.url);
    std::string url = request_.url;
    for (int redirect_count = 0; redirect_count <= kMaxRedirects; ++redirect_count) {
      configure(url, get_origin(url) == request_origin);
      const CURLcode code = curl_easy_perform(curl_);
      if (error_) std::rethrow_exception(error_);
      char* redirect_url = nullptr;
      curl_easy_getinfo(curl_, CURLINFO_REDIRECT_URL, &redirect_url);
      if (code != CURLE_OK || redirect_url == nullptr ||
          (!sink_ && get_origin(redirect_url) != request_origin))
        return code;
      url = redirect_url;
    }
    return CURLE_TOO_MANY_REDIRECTS;
  }

  // The end offset of the last chunk passed to the sink.
  int64_t get_end_offset() const { return position_.value_or(0); }

 private:
  void configure(const std::string& url, bool is_same_origin) {
    const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(curl_, option, value); };
    curl_easy_reset(curl_);
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_PROTOCOLS_STR, request_.url.starts_with("https:") ? "https" : "http,https");
    set(CURLOPT_USERAGENT, "tandem/" TANDEM_VERSION);
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_NOBODY, sink_ ? 0L : 1L);
    set(CURLOPT_BUFFERSIZE, 1L << 19);
    set(CURLOPT_WRITEFUNCTION, &RequestAttempt::on_body);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFOFUNCTION, &RequestAttempt::on_progress);
    set(CURLOPT_XFERINFODATA, this);
    const long timeout = std::min(request_.timeout, kMaxTimeoutSeconds);
    set(CURLOPT_CONNECTTIMEOUT, timeout);
    set(CURLOPT_LOW_SPEED_TIME, timeout);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    if (offset_ > 0) set(CURLOPT_RANGE, std::format("{}-", offset_).c_str());
    if (is_same_origin && !request_.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, request_.token.c_str());
    }
    // The last variable that is set takes precedence.
    for (const char* name : {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"}) {
      if (const auto file = get_env(name)) set(CURLOPT_CAINFO, file->c_str());
    }
    if (const auto directory = get_env("SSL_CERT_DIR")) set(CURLOPT_CAPATH, directory->c_str());
  }

  void receive(std::string_view bytes) {
    if (!position_) {
      const HttpResponse response = read_response(curl_);
      if (!response.ok()) return;
      position_ = response.status == 206
                      ? parse_integer_after(response.get_header("content-range"), "bytes ")
                      : 0;
      if (!position_ || *position_ > offset_) throw HttpError("the server sent the wrong range");
      if (request_.on_body) request_.on_body(response);
    }
    sink_(*position_, bytes);
    *position_ += std::ssize(bytes);
  }

  // Exceptions must not unwind through libcurl.
  static size_t on_body(char* data, size_t /*one*/, size_t size, void* self) noexcept {
    auto& attempt = *static_cast<RequestAttempt*>(self);
    try {
      attempt.receive({data, size});
      return size;
    } catch (...) {
      attempt.error_ = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
  }

  static int on_progress(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) noexcept {
    return static_cast<RequestAttempt*>(self)->request_.stop.stop_requested() ? 1 : 0;
  }

  CURL* curl_;
  const HttpRequest& request_;
  const HttpSink& sink_;
  int64_t offset_;
  std::optional<int64_t> position_;
  std::exception_ptr error_;
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl_slist_free_all};
};

bool is_transient_error(CURLcode code, long status) {
  constexpr CURLcode kTransientErrors[] = {
      CURLE_COULDNT_RESOLVE_HOST, CURLE_COULDNT_CONNECT, CURLE_SSL_CONNECT_ERROR,
      CURLE_OPERATION_TIMEDOUT,   CURLE_SEND_ERROR,      CURLE_RECV_ERROR,
      CURLE_GOT_NOTHING,          CURLE_PARTIAL_FILE,    CURLE_HTTP2,
      CURLE_HTTP2_STREAM};
  if (code == CURLE_OK) return status == 408 || status == 429 || status / 100 == 5;
  return std::ranges::contains(kTransientErrors, code);
}

// The delay after `failure_count` earlier failures. A delay that the server requests takes
// precedence.
double compute_backoff_seconds(CURL* curl, const HttpResponse& response, int failure_count) {
  if (response.headers.contains("retry-after")) {
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
    return seconds;
  }
  const auto reset = parse_integer_after(response.get_header("ratelimit"), ";t=");
  return response.status == 429 && reset ? *reset : kInitialBackoffSeconds * (1 << failure_count);
}

void sleep_unless_stopped(double seconds, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                         [] { return false; });
}

}  // namespace

HttpResponse HttpClient::send(const HttpRequest& request, const HttpSink& sink, int64_t offset) {
  bool has_responded = curl_ != nullptr;
  if (!curl_) curl_.reset(curl_easy_init(), curl_easy_cleanup);
  for (int failure_count = 0;; ++failure_count) {
    RequestAttempt attempt(curl_.get(), request, sink, offset);
    const CURLcode code = attempt.run();
    HttpResponse response = read_response(curl_.get());
    has_responded = has_responded || response.status != 0;
    if (attempt.get_end_offset() > offset) {
      offset = attempt.get_end_offset();
      failure_count = 0;
    }

    const std::string error_message =
        std::format("{}: {}", get_origin(request.url),
                    code == CURLE_OK ? std::format("HTTP status {}", response.status)
                                     : curl_easy_strerror(code));
    const double backoff_seconds = compute_backoff_seconds(curl_.get(), response, failure_count);
    const int max_retries = has_responded
                                ? request.max_retries
                                : std::min(request.max_retries, kMaxRetriesWithoutResponse);
    if (!is_transient_error(code, response.status) || failure_count >= max_retries ||
        backoff_seconds > kMaxBackoffSeconds) {
      if (code != CURLE_OK) throw HttpError(error_message);
      return response;
    }
    spdlog::warn("{}; trying again in {} s", error_message, backoff_seconds);
    sleep_unless_stopped(backoff_seconds, request.stop);
  }
}
#else
HttpResponse HttpClient::send(const HttpRequest&, const HttpSink&, int64_t) {
  throw HttpError("this build cannot download; build it with TANDEM_CURL=ON");
}
#endif

}  // namespace tandem::io
