#pragma once

#include <vector>

#include "tandem/io/file.h"

namespace tandem::io {

struct Image {
  int64_t width = 0, height = 0;
  std::vector<uint8_t> rgb;  // row by row
};

// Reads a PNG or JPEG, whatever its extension. Applies a JPEG's EXIF orientation, and composites
// transparency on white. Rejects an image of over 2^27 pixels.
Image read_image(const Path& file);

void write_png(const Path& file, const Image& image);

}  // namespace tandem::io
