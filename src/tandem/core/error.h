#pragma once

#include <format>
#include <stdexcept>
#include <string>
#include <utility>

namespace tandem {

// An error that the user can fix. The message names the location, the value and the fix; `main`
// prints it and exits with status 2. Every other exception exits with status 1.
class UserError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit UserError(std::format_string<Args...> format, Args&&... args)
      : std::runtime_error(std::format(format, std::forward<Args>(args)...)) {}
};

// Invalid bytes in a file or a message. The reader that catches it adds the source and the fix.
class ParseError : public std::runtime_error {
 public:
  explicit ParseError(const std::string& reason = "it is malformed") : std::runtime_error(reason) {}
};

}  // namespace tandem
