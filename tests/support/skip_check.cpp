// Linked into every test program: a skip is a failure unless tests/allowed_skips.txt has its
// reason.
#include <gtest/gtest.h>

#include <fstream>
#include <regex>
#include <string>
#include <vector>

namespace tandem::testing {
namespace {

bool is_allowed_skip(const std::string& reason) {
  std::ifstream patterns(TANDEM_ALLOWED_SKIPS);
  for (std::string pattern; std::getline(patterns, pattern);) {
    if (pattern.empty() || pattern[0] == '#') continue;
    if (std::regex_search(reason, std::regex(pattern))) return true;
  }
  return false;
}

// A listener may not report failures itself, so the environment does that at the end.
class SkipCheck final : public ::testing::Environment {
  class Listener final : public ::testing::EmptyTestEventListener {
   public:
    explicit Listener(std::vector<::testing::TestPartResult>& skips) : skips_(skips) {}

    void OnTestPartResult(const ::testing::TestPartResult& result) override {
      if (result.skipped()) skips_.push_back(result);
    }

   private:
    std::vector<::testing::TestPartResult>& skips_;
  };

 public:
  SkipCheck() { ::testing::UnitTest::GetInstance()->listeners().Append(new Listener(skips_)); }

  void TearDown() override {
    for (const ::testing::TestPartResult& skip : skips_) {
      if (is_allowed_skip(skip.message())) continue;
      ADD_FAILURE_AT(skip.file_name(), skip.line_number())
          << "the reason of this skip is not in tests/allowed_skips.txt: " << skip.message();
    }
  }

 private:
  std::vector<::testing::TestPartResult> skips_;
};

[[maybe_unused]] const auto* const kSkipCheck = ::testing::AddGlobalTestEnvironment(new SkipCheck);

}  // namespace
}  // namespace tandem::testing
