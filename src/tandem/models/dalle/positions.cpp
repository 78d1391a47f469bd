#include "tandem/models/dalle/positions.h"

#include <cmath>
#include <numbers>

namespace tandem::models::dalle {
namespace {

// Calls visit(position in the segment, grid cell index) for each token. The cell index is negative
// for text.
template <typename Visit>
void for_each_token(const ops::VarlenLayout& layout, const Visit& visit) {
  for (const kernels::Segment& segment : layout.segments) {
    for (int64_t position = segment.key_length - segment.query_length;
         position < segment.key_length; ++position) {
      visit(position, position - segment.prefix_length);
    }
  }
}

// Returns linspace(first, last, count)[index].
double get_linspace_value(double first, double last, int64_t index, int64_t count) {
  return first + (last - first) * index / std::max<int64_t>(1, count - 1);
}

}  // namespace

ops::Rope make_rope(const ops::VarlenLayout& layout, int64_t grid_size, int64_t head_size) {
  // Image tokens have a fixed large text position, and text tokens a coordinate far outside the
  // grid.
  constexpr double kImagePosition = 8192, kTextCoordinate = -10, kBase = 10000;
  const int64_t third = head_size / 3, pair_count = third / 2;
  std::vector<double> angles;
  for_each_token(layout, [&](int64_t position, int64_t cell) {
    for (int64_t i = 0; i < pair_count; ++i) {
      angles.push_back((cell < 0 ? position : kImagePosition) * std::pow(kBase, -2.0 * i / third));
    }
    for (const int64_t grid_index : {cell / grid_size, cell % grid_size}) {
      const double coordinate =
          cell < 0 ? kTextCoordinate : get_linspace_value(-1, 1, grid_index, grid_size);
      for (int64_t i = 0; i < pair_count; ++i) {
        angles.push_back(coordinate * std::numbers::pi * get_linspace_value(1, 5, i, pair_count));
      }
    }
  });
  ops::Rope rope(
      ops::upload(angles, layout.positions.device()).view({layout.get_token_count(), -1}),
      /*is_neox_style=*/false);
  rope.rotates_values = true;
  return rope;
}

ops::TokenShift make_shift(const ops::VarlenLayout& layout, int64_t grid_size, bool is_decoding) {
  constexpr int32_t kParts = 4;
  const int64_t step = is_decoding ? layout.get_token_count() : 1,
                first = is_decoding ? grid_size * step : 0;
  std::vector<int32_t> sources;
  for_each_token(layout, [&](int64_t position, int64_t cell) {
    const int64_t token = first + std::ssize(sources) / kParts;
    const auto add_source = [&](bool exists, int64_t distance) {
      sources.push_back(exists ? kParts * (token - distance * step) + sources.size() % kParts : -1);
    };
    cell < 0 ? add_source(position > 0, 1) : add_source(cell >= grid_size, grid_size);
    add_source(cell < 0 ? position > 0 : cell % grid_size > 0, 1);
    add_source(true, 0);
    add_source(true, 0);
  });
  return {sources, kParts * (first + layout.get_token_count()), kParts, layout.positions.device()};
}

}  // namespace tandem::models::dalle
