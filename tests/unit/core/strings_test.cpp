#include "tandem/core/strings.h"

#include <gtest/gtest.h>

namespace tandem {
namespace {

TEST(Strings, Join) {
  EXPECT_EQ(join({}), "");
  EXPECT_EQ(join({"", "a", "b"}, "/"), "/a/b");
}

TEST(Strings, FindClosestMatchLimitsEditDistance) {
  EXPECT_EQ(find_closest_match("stpes", {"seed", "steps"}), "steps");
  EXPECT_EQ(find_closest_match("batc", {"patch", "batch"}), "batch");
  EXPECT_EQ(find_closest_match("ab", {"lr"}), "");
  EXPECT_EQ(find_closest_match("learning", {"warning"}), "warning");
  EXPECT_EQ(find_closest_match("learning", {"morning"}), "");
}

TEST(Strings, Numbers) {
  EXPECT_EQ(format_integer(0), "0");
  EXPECT_EQ(format_integer(-999), "-999");
  EXPECT_EQ(format_integer(1000), "1,000");
  EXPECT_EQ(format_integer(INT64_MIN), "-9,223,372,036,854,775,808");
  EXPECT_EQ(format_bytes(1 << 19), "0.5 MiB");
  EXPECT_EQ(format_bytes(3 << 29), "1.5 GiB");
}

}  // namespace
}  // namespace tandem
