#include "tandem/core/strings.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <format>
#include <numeric>
#include <utility>

#include "tandem/core/error.h"

namespace tandem {
namespace {

size_t compute_edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::ranges::iota(row, 0);
  for (size_t i = 0; i < a.size(); ++i) {
    size_t diagonal = std::exchange(row[0], i + 1);
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (a[i] != b[j] ? 1 : 0)});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

}  // namespace

std::string to_lower(std::string_view text) { return absl::AsciiStrToLower(text); }

bool equals_ignore_case(std::string_view a, std::string_view b) {
  return absl::EqualsIgnoreCase(a, b);
}

std::string join(const std::vector<std::string>& items, std::string_view separator) {
  return absl::StrJoin(items, separator);
}

std::string replace_all(std::string_view text, std::string_view pattern,
                        std::string_view replacement) {
  return absl::StrReplaceAll(text, {{pattern, replacement}});
}

std::string to_base64(std::string_view bytes) { return absl::Base64Escape(bytes); }

std::string from_base64(std::string_view text) {
  std::string bytes;
  if (!absl::Base64Unescape(text, &bytes)) throw UserError("'{:.20}...' is not base64", text);
  return bytes;
}

std::string find_closest_match(std::string_view word, const std::vector<std::string>& candidates) {
  std::string best;
  size_t best_distance = std::min<size_t>(2, word.size() / 2) + 1;
  for (const auto& candidate : candidates) {
    const size_t distance = compute_edit_distance(word, candidate);
    if (distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

std::string format_integer(int64_t number) {
  std::string text = std::to_string(number);
  for (auto position = std::ssize(text) - 3; position > (number < 0 ? 1 : 0); position -= 3)
    text.insert(position, ",");
  return text;
}

std::string format_bytes(double bytes) {
  constexpr double kMiB = 1 << 20, kGiB = 1 << 30;
  return bytes < kGiB ? std::format("{:.1f} MiB", bytes / kMiB)
                      : std::format("{:.1f} GiB", bytes / kGiB);
}

}  // namespace tandem
