// Images with captions, read from a directory or generated.
#pragma once

#include <functional>
#include <optional>

#include "tandem/io/image.h"

namespace tandem::data {

struct ImageFolderDataset {
  struct Entry {
    std::string name;
    // These throw UserError if the image or caption cannot be read.
    std::function<io::Image()> load_image;
    std::function<std::string()> load_caption;
  };

  // Opens a directory that has PNG or JPEG files at any depth, or `generated:shapes`. Otherwise
  // returns nullopt.
  static std::optional<ImageFolderDataset> open(const std::string& path);

  std::vector<Entry> entries;
  // Changes with any image or caption.
  std::string fingerprint;
};

// Synthetic images such as "a red circle", in six colors and three shapes, at random positions and
// sizes.
ImageFolderDataset make_shapes_dataset();

}  // namespace tandem::data
