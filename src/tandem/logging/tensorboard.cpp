// Field numbers are those of TensorBoard's event.proto, summary.proto and tensor.proto.
#include <chrono>

#include "tandem/io/hash.h"
#include "tandem/io/protobuf.h"
#include "tandem/logging/sink.h"

namespace tandem::logging {
namespace {

using Proto = io::ProtobufWriter;

template <typename T>
std::string to_raw_bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// TensorBoard renders text as Markdown, in which an indented block is shown verbatim.
std::string to_markdown_code_block(const std::string& text) {
  std::string block = "    ";
  for (const char c : text) block += c == '\n' || c == '\r' ? "\n    " : std::string(1, c);
  return block;
}

class TensorBoardSink final : public Sink {
 public:
  TensorBoardSink(const io::Path& file, int64_t first_step) : file_(io::File::create(file)) {
    constexpr int kFileVersion = 3, kSessionLog = 7, kStatus = 1, kStart = 1;
    write(make_event(0).write_bytes(kFileVersion, "brain.Event:2"));
    write(
        make_event(first_step).write_message(kSessionLog, Proto().write_integer(kStatus, kStart)));
  }

  void log_scalars(int64_t step, const Scalars& values) override {
    constexpr int kSimpleValue = 2;
    Proto summary;
    for (const auto& [tag, value] : values) {
      summary.write_message(kValue, Proto().write_bytes(kTag, tag).write_floating_point(
                                        kSimpleValue, static_cast<float>(value)));
    }
    write(make_event(step).write_message(kSummary, summary));
  }

  void log_text(int64_t step, const std::string& text) override {
    constexpr int kMetadata = 9, kPluginData = 1, kPluginName = 1;
    constexpr int kTensor = 8, kType = 1, kString = 7, kStringValue = 8;
    write_value(
        step,
        Proto()
            .write_bytes(kTag, "samples/text")
            .write_message(kMetadata, Proto().write_message(
                                          kPluginData, Proto().write_bytes(kPluginName, "text")))
            .write_message(kTensor, Proto()
                                        .write_integer(kType, kString)
                                        .write_bytes(kStringValue, to_markdown_code_block(text))));
  }

  void log_image(int64_t step, const io::Image& image, const io::Path& png_path) override {
    constexpr int kImage = 4, kHeight = 1, kWidth = 2, kChannels = 3, kEncoded = 4;
    write_value(
        step,
        Proto()
            .write_bytes(kTag, "samples/pictures")
            .write_message(kImage, Proto()
                                       .write_integer(kHeight, image.height)
                                       .write_integer(kWidth, image.width)
                                       .write_integer(kChannels, 3)
                                       .write_bytes(kEncoded, io::MappedFile(png_path).bytes())));
  }

 private:
  static constexpr int kSummary = 5, kValue = 1, kTag = 1;

  static Proto make_event(int64_t step) {
    constexpr int kWallTime = 1, kStep = 2;
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    return Proto().write_floating_point(kWallTime, now.count()).write_integer(kStep, step);
  }

  void write_value(int64_t step, const Proto& value) {
    write(make_event(step).write_message(kSummary, Proto().write_message(kValue, value)));
  }

  void write(const Proto& event) {
    const std::string length = to_raw_bytes<uint64_t>(event.buffer.size());
    file_.write(length + to_raw_bytes(io::compute_tfrecord_checksum(length)) + event.buffer +
                to_raw_bytes(io::compute_tfrecord_checksum(event.buffer)));
  }

  io::File file_;
};

}  // namespace

std::unique_ptr<Sink> open_tensorboard(const io::Path& file, int64_t first_step) {
  io::make_directories(file.parent_path());
  return std::make_unique<TensorBoardSink>(file, first_step);
}

}  // namespace tandem::logging
