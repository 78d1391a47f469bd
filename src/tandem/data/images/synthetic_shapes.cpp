#include <array>
#include <cmath>
#include <format>

#include "tandem/core/random.h"
#include "tandem/data/images/image_dataset.h"

namespace tandem::data {
namespace {

constexpr int64_t kShapeImageCount = 3600, kShapeImageSize = 64;
constexpr std::array kShapes = {"circle", "square", "triangle"};

struct Color {
  const char* name;
  std::array<uint8_t, 3> rgb;
};
constexpr std::array<Color, 6> kColors = {{{"red", {230, 40, 40}},
                                           {"green", {40, 200, 60}},
                                           {"blue", {50, 80, 240}},
                                           {"yellow", {240, 220, 40}},
                                           {"purple", {170, 60, 220}},
                                           {"white", {240, 240, 240}}}};

// The shape spans -1 to 1.
bool is_inside_shape(size_t shape, double x, double y) {
  if (shape == 0) return std::hypot(x, y) <= 1;
  return std::abs(y) <= 1 && std::abs(x) <= (shape == 1 ? 1 : (y + 1) / 2);
}

io::Image render_shape(size_t shape, const Color& color, RandomKey key) {
  const double radius = kShapeImageSize * (0.25 + 0.15 * key.uniform(0));
  const double center_x = radius + (kShapeImageSize - 2 * radius) * key.uniform(1);
  const double center_y = radius + (kShapeImageSize - 2 * radius) * key.uniform(2);
  io::Image image{kShapeImageSize, kShapeImageSize,
                  std::vector<uint8_t>(3 * kShapeImageSize * kShapeImageSize)};
  for (int64_t y = 0; y < kShapeImageSize; ++y) {
    for (int64_t x = 0; x < kShapeImageSize; ++x) {
      if (!is_inside_shape(shape, (x + 0.5 - center_x) / radius, (y + 0.5 - center_y) / radius))
        continue;
      std::ranges::copy(color.rgb, &image.rgb[3 * (y * kShapeImageSize + x)]);
    }
  }
  return image;
}

}  // namespace

ImageFolderDataset make_shapes_dataset() {
  ImageFolderDataset dataset{.fingerprint = "coloured shapes 1"};
  for (size_t i = 0; i < kShapeImageCount; ++i) {
    const size_t shape = i % kShapes.size();
    const Color color = kColors[i / kShapes.size() % kColors.size()];
    dataset.entries.push_back({std::to_string(i),
                               [=] { return render_shape(shape, color, RandomKey(i)); },
                               [=] { return std::format("a {} {}", color.name, kShapes[shape]); }});
  }
  return dataset;
}

}  // namespace tandem::data
