#include "tandem/io/image.h"

#if TANDEM_IMAGES
#include <libexif/exif-data.h>
#include <png.h>
#include <turbojpeg.h>
#endif

#include <algorithm>
#include <memory>

#include "tandem/core/error.h"

namespace tandem::io {

#if TANDEM_IMAGES
namespace {

Image make_white_image(int64_t width, int64_t height, const Path& file) {
  if (width * height > 1 << 27 || width * height <= 0) {
    throw UserError("{} has {} x {} pixels, which is too many", file.string(), width, height);
  }
  return {width, height, std::vector<uint8_t>(3 * width * height, 255)};
}

Image decode_png(std::string_view bytes, const Path& file) {
  png_image png{.version = PNG_IMAGE_VERSION};
  const std::unique_ptr<png_image, void (*)(png_image*)> png_guard(&png, png_image_free);
  if (png_image_begin_read_from_memory(&png, bytes.data(), bytes.size()) != 0) {
    Image image = make_white_image(png.width, png.height, file);
    png.format = PNG_FORMAT_RGB;
    // Otherwise libpng treats 16-bit samples as linear, not sRGB.
    png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
    const png_color white{255, 255, 255};
    if (png_image_finish_read(&png, &white, image.rgb.data(), 0, nullptr) != 0) return image;
  }
  throw UserError("{} is not a readable PNG or JPEG ({})", file.string(), png.message);
}

// Cameras store an image in sensor orientation, with an EXIF tag that selects one of eight
// combinations of rotation and mirroring.
Image apply_exif_orientation(Image image, std::string_view bytes) {
  const std::unique_ptr<ExifData, void (*)(ExifData*)> exif(
      exif_data_new_from_data(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()),
      exif_data_unref);
  const ExifEntry* entry =
      exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  const int orientation = entry != nullptr && entry->size >= 2
                              ? exif_get_short(entry->data, exif_data_get_byte_order(exif.get()))
                              : 1;
  if (orientation < 2 || orientation > 8) return image;
  const bool swap_axes = orientation >= 5,
             flip_x = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool flip_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image oriented{swap_axes ? image.height : image.width, swap_axes ? image.width : image.height,
                 image.rgb};
  for (int64_t i = 0; i < image.width * image.height; ++i) {
    int64_t x = i % oriented.width, y = i / oriented.width;
    if (swap_axes) std::swap(x, y);
    if (flip_x) x = image.width - 1 - x;
    if (flip_y) y = image.height - 1 - y;
    std::copy_n(&image.rgb[3 * (y * image.width + x)], 3, &oriented.rgb[3 * i]);
  }
  return oriented;
}

Image decode_jpeg(std::string_view bytes, const Path& file) {
  const std::unique_ptr<void, void (*)(void*)> handle(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  void* const jpeg = handle.get();
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  tj3Set(jpeg, TJPARAM_SCANLIMIT, 500);
  if (tj3DecompressHeader(jpeg, data, bytes.size()) == 0) {
    Image image =
        make_white_image(tj3Get(jpeg, TJPARAM_JPEGWIDTH), tj3Get(jpeg, TJPARAM_JPEGHEIGHT), file);
    if (tj3Decompress8(jpeg, data, bytes.size(), image.rgb.data(), 0, TJPF_RGB) == 0) {
      return apply_exif_orientation(std::move(image), bytes);
    }
  }
  throw UserError("{} is not a readable JPEG ({})", file.string(), tj3GetErrorStr(jpeg));
}

}  // namespace

Image read_image(const Path& file) {
  const std::string bytes = read_file(file);
  return (bytes.starts_with("\xFF\xD8") ? decode_jpeg : decode_png)(bytes, file);
}

void write_png(const Path& file, const Image& image) {
  png_image png{.version = PNG_IMAGE_VERSION,
                .width = static_cast<uint32_t>(image.width),
                .height = static_cast<uint32_t>(image.height),
                .format = PNG_FORMAT_RGB};
  std::string bytes(PNG_IMAGE_PNG_SIZE_MAX(png), '\0');
  png_alloc_size_t size = bytes.size();
  if (png_image_write_to_memory(&png, bytes.data(), &size, 0, image.rgb.data(), 0, nullptr) == 0) {
    throw UserError("cannot encode {} ({})", file.string(), png.message);
  }
  write_file(file, std::string_view(bytes).substr(0, size));
}
#else
Image read_image(const Path& file) {
  throw std::runtime_error(file.string() + " is an image; build with TANDEM_IMAGES=ON");
}

void write_png(const Path& file, const Image& /*image*/) { read_image(file); }
#endif

}  // namespace tandem::io
