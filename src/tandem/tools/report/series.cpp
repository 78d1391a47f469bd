#include "tandem/tools/report/series.h"

#include <nlohmann/json.hpp>

namespace tandem::report {

void Series::Point::merge(const Point& next) {
  *this = {next.step, count + next.count, sum + next.sum, std::min(min, next.min),
           std::max(max, next.max)};
}

void Series::add(int64_t step, double value) {
  const Point point{step, 1, value, value, value};
  if (!points_.empty() && points_.back().count < values_per_point_)
    return points_.back().merge(point);
  if (points_.size() == kMaxPoints) {
    for (size_t i = 0; i < kMaxPoints / 2; ++i)
      (points_[i] = points_[2 * i]).merge(points_[2 * i + 1]);
    points_.resize(kMaxPoints / 2);
    values_per_point_ *= 2;
  }
  points_.push_back(point);
}

nlohmann::ordered_json Series::to_json_points() const {
  auto rows = nlohmann::ordered_json::array();
  for (const Point& point : points_)
    rows.push_back({point.step, point.sum / point.count, point.min, point.max});
  return rows;
}

}  // namespace tandem::report
