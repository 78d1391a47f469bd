#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <format>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace tandem::testing {

struct Request {
  std::string method, path;
  std::map<std::string, std::string> headers;
};

struct Response {
  int status = 200;
  std::string body;
  std::map<std::string, std::string> headers;
  // The body is truncated to this size.
  size_t max_body_bytes = std::string::npos;
  // After sending, keeps the connection open until the client closes it.
  bool stall = false;
};

// An HTTP server on loopback that serves one request per connection, sequentially.
class MockServer {
 public:
  explicit MockServer(std::function<Response(const Request&)> handler)
      : handler_(std::move(handler)), socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (::bind(socket_, generic, size) != 0 || ::listen(socket_, 16) != 0 ||
        ::getsockname(socket_, generic, &size) != 0) {
      throw std::runtime_error("cannot listen on loopback");
    }
    url_ = std::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int client = 0; (client = ::accept(socket_, nullptr, nullptr)) >= 0; ::close(client)) {
        serve(client);
      }
    });
  }

  ~MockServer() {
    ::shutdown(socket_, SHUT_RDWR);
    thread_.join();
    ::close(socket_);
  }

  const std::string& url() const { return url_; }

  // The requests since the last call.
  std::vector<Request> take_requests() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(requests_, {});
  }

 private:
  static Request receive(int client) {
    std::string text;
    for (char c = 0; !text.ends_with("\r\n\r\n") && ::read(client, &c, 1) == 1;) text += c;
    std::istringstream lines(text);
    Request request;
    std::string name, value;
    lines >> request.method >> request.path >> value;
    while (lines >> name >> std::ws && std::getline(lines, value, '\r')) {
      request.headers[name.substr(0, name.size() - 1)] = value;
    }
    return request;
  }

  void serve(int client) {
    const Request request = receive(client);
    std::unique_lock lock(mutex_);
    requests_.push_back(request);
    lock.unlock();

    Response response = handler_(request);
    response.headers.emplace("Content-Length", std::to_string(response.body.size()));
    std::string text = std::format("HTTP/1.1 {} Mock\r\nConnection: close\r\n", response.status);
    for (const auto& [name, value] : response.headers)
      text += std::format("{}: {}\r\n", name, value);
    text +=
        "\r\n" + response.body.substr(0, request.method == "HEAD" ? 0 : response.max_body_bytes);
    ::send(client, text.data(), text.size(), MSG_NOSIGNAL);
    if (response.stall) receive(client);
  }

  std::function<Response(const Request&)> handler_;
  int socket_;
  std::string url_;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace tandem::testing
