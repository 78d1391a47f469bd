#include "tandem/logging/step_log.h"

#include <nlohmann/json.hpp>

#include "support/files.h"

namespace tandem::logging {
namespace {

TEST(StepLog, ResumesAfterTheLastStepAtAnyTruncationOffset) {
  const tandem::testing::TempDirectory directory;
  const std::string line = "{\"step\":1}\n", lines = line + "{\"step\":2}\n{\"step\":3}\n";
  for (size_t truncated_size = 0; truncated_size <= lines.size(); ++truncated_size) {
    const auto path = directory.write("log.jsonl", lines.substr(0, truncated_size));
    StepLog(path, 2).append({{"step", 9}});
    const size_t kept_size = std::min<size_t>(2, truncated_size / line.size()) * line.size();
    EXPECT_EQ(io::read_file(path), lines.substr(0, kept_size) + "{\"step\":9}\n") << truncated_size;
  }
}

}  // namespace
}  // namespace tandem::logging
