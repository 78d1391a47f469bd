#include "tandem/data/images/image_dataset.h"

#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"
#include "tandem/data/readers/text_reader.h"
#include "tandem/io/hash.h"
#include "tandem/io/run_files.h"

namespace tandem::data {
namespace {

namespace fs = std::filesystem;

bool is_image_file(const io::Path& file) {
  const std::string extension = to_lower(file.extension().string());
  return extension == ".png" || extension == ".jpg" || extension == ".jpeg";
}

std::set<io::Path> list_files_recursively(const io::Path& directory) {
  std::set<io::Path> files;
  for (fs::recursive_directory_iterator entry(directory), end; entry != end; ++entry) {
    if (entry->path().filename().native().starts_with('.') || io::is_run_file(entry->path())) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.insert(entry->path().lexically_normal());
    }
  }
  return files;
}

std::string read_caption(const io::Path& file) {
  std::string text;
  for (TextReader reader(file); text.size() < 1 << 16 && reader.append_to(text);) {
  }
  return text.erase(text.find_last_not_of(" \t\n") + 1).erase(0, text.find_first_not_of(" \t\n"));
}

// Reads metadata.jsonl in the format of Hugging Face's ImageFolder.
void read_metadata(const io::Path& file, std::map<io::Path, std::string>& captions) {
  using enum Field::Kind;
  const auto reader =
      open_record_reader({file, Format::kJsonl},
                         {{.name = "file_name", .option = "its file_name"},
                          {.name = "text", .option = "", .kind = kText, .is_optional = true},
                          {.name = "caption", .option = "", .kind = kText, .is_optional = true}});
  while (const auto record = reader->next()) {
    const io::Path image_path = (file.parent_path() / (*record)[0]).lexically_normal();
    captions[image_path] = (*record)[(*record)[1].empty() ? 2 : 1];
  }
}

}  // namespace

std::optional<ImageFolderDataset> ImageFolderDataset::open(const std::string& path) {
  if (path == "generated:shapes") return make_shapes_dataset();
  std::error_code ignored_error;
  if (!fs::is_directory(path, ignored_error)) return std::nullopt;
  const std::set<io::Path> files = list_files_recursively(path);
  if (std::ranges::none_of(files, is_image_file)) return std::nullopt;

  io::Hash fingerprint;
  std::map<io::Path, std::string> captions;
  std::map<io::Path, io::Path> caption_files;  // by their paths without an extension
  for (const io::Path& file : files) {
    struct stat file_stat = {};
    ::stat(file.c_str(), &file_stat);
    fingerprint.add(std::format("{} {} {}.{}\n", absolute(file).string(), file_stat.st_size,
                                file_stat.st_ctim.tv_sec, file_stat.st_ctim.tv_nsec));
    if (to_lower(file.filename().string()) == "metadata.jsonl") read_metadata(file, captions);
    if (to_lower(file.extension().string()) == ".txt")
      caption_files[io::Path(file).replace_extension()] = file;
  }
  std::set<io::Path> image_paths;
  std::ranges::copy_if(files, std::inserter(image_paths, image_paths.end()), is_image_file);
  // An image that is listed but missing is reported like any other unreadable one.
  for (const auto& [image_path, caption] : captions) image_paths.insert(image_path);

  ImageFolderDataset dataset{.fingerprint = fingerprint.to_hex()};
  for (const io::Path& image_path : image_paths) {
    const auto metadata_entry = captions.extract(image_path);
    const auto caption = [metadata_caption = metadata_entry ? metadata_entry.mapped() : "",
                          caption_file = caption_files[io::Path(image_path).replace_extension()],
                          image_path] {
      if (!metadata_caption.empty()) return metadata_caption;
      if (!caption_file.empty()) return read_caption(caption_file);
      throw UserError("{} has no caption, in metadata.jsonl or a .txt file of the same name",
                      image_path.string());
    };
    dataset.entries.push_back(
        {image_path, [image_path] { return io::read_image(image_path); }, caption});
  }
  return dataset;
}

}  // namespace tandem::data
