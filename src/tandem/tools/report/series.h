#pragma once

#include <cstdint>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace tandem::report {

// A downsampled time series in bounded memory. Each point aggregates the same number of values, and
// keeps their minimum and maximum, so that no spike is lost.
class Series {
 public:
  static constexpr size_t kMaxPoints = 1024;

  // `step` must increase from call to call.
  void add(int64_t step, double value);
  // [[last step, mean, min, max], ...]
  nlohmann::ordered_json to_json_points() const;

 private:
  struct Point {
    void merge(const Point& next);

    int64_t step, count;
    double sum, min, max;
  };

  std::vector<Point> points_;
  int64_t values_per_point_ = 1;
};

}  // namespace tandem::report
