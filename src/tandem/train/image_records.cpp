#include "tandem/train/image_records.h"

#include <ATen/ops/stack.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <chrono>

#include "tandem/checkpoint/image_tokenizer.h"
#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/images/image_dataset.h"
#include "tandem/io/hash.h"
#include "tandem/io/remote.h"

namespace tandem::train {
namespace {

using at::Tensor;
using Clock = std::chrono::steady_clock;

// The settings for encoding an image.
struct ImageEncoder {
  int64_t resolution;
  std::optional<checkpoint::ImageTokenizer>
      tokenizer;  // if empty, the image is stored as RGB bytes

  std::string compute_fingerprint() const {
    io::Hash hash;
    hash.add(std::format("pictures 1 {}", resolution));
    if (!tokenizer) return hash.to_hex();
    for (const auto& [name, tensor] : tokenizer->weights) {
      const Tensor contiguous_tensor = tensor.contiguous();
      hash.add(name).add({static_cast<const char*>(contiguous_tensor.const_data_ptr()),
                          contiguous_tensor.nbytes()});
    }
    return hash.to_hex();
  }
};

ImageEncoder make_image_encoder(const models::Model& model, const std::string& path) {
  if (const auto* autoencoder = models::find_interface<models::ImageAutoencoder>(model))
    return {autoencoder->resolution()};
  const auto tokenizer = checkpoint::ImageTokenizer::from_model(model);
  if (!tokenizer)
    throw UserError("{} contains images; set model.image_tokenizer to encode them", path);
  return {tokenizer->create_model()->resolution(), tokenizer};
}

// Returns the error messages of the images that were skipped.
Strings write_records(const data::ImageFolderDataset& dataset, const ImageEncoder& encoder,
                      c10::Device device, const data::DataOptions& options, io::File& file) {
  const auto autoencoder = encoder.tokenizer ? encoder.tokenizer->load(device) : nullptr;
  const size_t batch_size =
      std::max<int64_t>(1, (1 << 16) / (encoder.resolution * encoder.resolution));
  Strings errors, captions;
  std::vector<Tensor> crops;
  Clock::time_point last_log_time = Clock::now();
  for (const data::ImageFolderDataset::Entry& entry : dataset.entries) {
    try {
      std::string caption = autoencoder ? entry.load_caption() : "";
      crops.push_back(checkpoint::center_crop_and_resize(entry.load_image(), encoder.resolution));
      captions.push_back(std::move(caption));
    } catch (const UserError& error) {
      errors.emplace_back(error.what());
    }
    if (crops.empty() || (crops.size() < batch_size && &entry != &dataset.entries.back())) continue;
    const Tensor stacked_images = at::stack(std::exchange(crops, {}));
    const Tensor codes =
        (autoencoder ? autoencoder->encode(stacked_images) : stacked_images.flatten(1))
            .to(at::kInt);
    for (int64_t i = 0; i < codes.size(0); ++i) {
      const nlohmann::json record = {{options.input_field.value_or("caption"), captions[i]},
                                     {options.target_field.value_or("code"),
                                      std::span(codes[i].data_ptr<int32_t>(), codes.size(1))}};
      file.write(record.dump() + '\n');
    }
    captions.clear();
    if (Clock::now() - last_log_time < std::chrono::seconds(10)) continue;
    last_log_time = Clock::now();
    spdlog::info("Encoded {} of {} images", format_integer(&entry - dataset.entries.data() + 1),
                 format_integer(std::ssize(dataset.entries)));
  }
  return errors;
}

std::string get_or_build_records(const std::string& path, const data::ImageFolderDataset& dataset,
                                 const ImageEncoder& encoder, c10::Device device,
                                 const data::DataOptions& options) {
  io::Hash hash;
  hash.add(dataset.fingerprint).add(encoder.compute_fingerprint());
  hash.add(options.input_field.value_or("") + '\n' + options.target_field.value_or(""));
  const std::string stem = io::get_cache_directory("pictures") / hash.to_hex();
  const io::Path records_path = stem + ".jsonl", partial_path = stem + ".partial",
                 errors_path = stem + ".faults";
  io::File lock(stem + ".lock", O_RDWR | O_CREAT);
  lock.lock(/*wait=*/true);
  if (!exists(records_path) || !exists(errors_path)) {
    io::File file = io::File::create(partial_path);
    const nlohmann::json errors = write_records(dataset, encoder, device, options, file);
    io::write_file(errors_path,
                   errors.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    file.sync();
    io::rename_durably(partial_path, records_path);
  }
  const Strings errors = io::read_json(errors_path);
  constexpr size_t kMaxLoggedErrors = 20;
  for (size_t i = 0; i < std::min(kMaxLoggedErrors, errors.size()); ++i)
    spdlog::warn("{}", errors[i]);
  if (errors.size() == dataset.entries.size()) throw UserError("{} has no usable image", path);
  if (!errors.empty()) {
    spdlog::warn("{}: skipped {} of {} images, which {} lists", path,
                 format_integer(std::ssize(errors)), format_integer(std::ssize(dataset.entries)),
                 errors_path.string());
  }
  return records_path;
}

}  // namespace

data::DataOptions resolve_image_directories(data::DataOptions options, const models::Model& model,
                                            runtime::DeviceKind device_kind) {
  if (!data::reads_images(options.objective)) return options;
  const c10::Device device =
      runtime::resolve_device(device_kind, runtime::Precision::kFloat32).device;
  options.for_each_path_list([&](const std::string& /*key*/, Strings& paths) {
    for (std::string& path : paths) {
      const auto dataset = data::ImageFolderDataset::open(io::expand_home(path));
      if (dataset)
        path =
            get_or_build_records(path, *dataset, make_image_encoder(model, path), device, options);
    }
  });
  return options;
}

}  // namespace tandem::train
