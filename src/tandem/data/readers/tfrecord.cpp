// TFRecord files of tf.train.Example messages.

#include <bit>
#include <limits>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"
#include "tandem/io/decompressing_reader.h"
#include "tandem/io/hash.h"
#include "tandem/io/protobuf.h"

namespace tandem::data {
namespace {

using io::ProtobufReader;

// A record is its length, the length's checksum, the payload and the payload's checksum.
constexpr size_t kLengthSize = sizeof(uint64_t), kChecksumSize = sizeof(uint32_t);
constexpr size_t kHeaderSize = kLengthSize + kChecksumSize;

template <typename Number>
Number read_little_endian(std::string_view bytes) {
  static_assert(std::endian::native == std::endian::little);
  Number number = 0;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

bool has_valid_checksum(std::string_view bytes) {
  const std::string_view content = bytes.substr(0, bytes.size() - kChecksumSize);
  return io::compute_tfrecord_checksum(content) ==
         read_little_endian<uint32_t>(bytes.substr(content.size()));
}

// An uncompressed file may start with a compression format's magic bytes; the header checksum
// disambiguates.
io::Compression detect_tfrecord_compression(const io::Path& path) {
  std::string header;
  io::DecompressingReader(path, io::Compression::kNone).append_to(header, kHeaderSize);
  if (header.size() < kHeaderSize || has_valid_checksum(header)) return io::Compression::kNone;
  // RFC 1950: the method is deflate, and the first two bytes are a multiple of 31.
  const auto first = static_cast<unsigned char>(header[0]);
  const auto second = static_cast<unsigned char>(header[1]);
  const bool is_zlib = (first & 0x0F) == 8 && (first << 8 | second) % 31 == 0;
  return is_zlib ? io::Compression::kZlib : io::detect_compression(path);
}

class TfRecordReader final : public TokenIdReader {
 public:
  TfRecordReader(const Source& source, std::string feature)
      : name_(source.name()),
        input_(source.path, detect_tfrecord_compression(source.path)),
        feature_(std::move(feature)) {}

  std::optional<std::span<const int32_t>> next() override {
    bytes_.clear();
    if (input_.append_to(bytes_, kHeaderSize) == 0) return std::nullopt;
    ++record_number_;
    validate_checksum(kHeaderSize, "length");
    const auto size = read_little_endian<uint64_t>(bytes_);
    if (size > kMaxRecordSize) {
      throw UserError("{} is over {}; split it", get_location(), format_bytes(kMaxRecordSize));
    }
    bytes_.clear();
    input_.append_to(bytes_, size + kChecksumSize);
    validate_checksum(size + kChecksumSize, "content");
    try {
      read_int64_list(find_feature(std::string_view(bytes_).substr(0, size)));
    } catch (const ParseError&) {
      throw UserError("{} is not a tf.train.Example; write the ids as one", get_location());
    }
    return ids_;
  }

  std::string get_location() const override {
    return std::format("{}, record {}", name_, record_number_);
  }

 private:
  void validate_checksum(size_t size, std::string_view part) const {
    if (bytes_.size() < size) {
      throw UserError("{}: the file ends inside the record; copy it again", get_location());
    }
    if (has_valid_checksum(bytes_)) return;
    throw UserError("{}: the checksum of its {} is wrong, so the file is corrupt{}; copy it again",
                    get_location(), part, record_number_ == 1 ? " or not a TFRecord file" : "");
  }

  // Example.features (1) contains a map (1) from a key (1) to a Feature (2).
  std::string_view find_feature(std::string_view bytes) const {
    std::optional<std::string_view> found;
    Strings keys;
    for (ProtobufReader example(bytes); const auto features = example.read_next_field(1);) {
      for (ProtobufReader map(*features); const auto entry = map.read_next_field(1);) {
        if (keys.emplace_back(ProtobufReader(*entry).get_bytes(1)) != feature_) continue;
        found = ProtobufReader(*entry).get_bytes(2);
      }
    }
    if (found) return *found;
    throw UserError("{} has no feature '{}'; set data.field to one of its features: {:.200}",
                    get_location(), feature_, join(keys));
  }

  // A Feature is a list of bytes (1), floats (2) or int64s (3), whose values (1) may be packed.
  void read_int64_list(std::string_view feature) {
    if (ProtobufReader(feature).read_next_field(1) || ProtobufReader(feature).read_next_field(2)) {
      throw UserError(
          "{}: the feature '{}' contains bytes or floats; it must be an int64 list of token ids, "
          "or data.field must name another",
          get_location(), feature_);
    }
    ids_.clear();
    for (ProtobufReader list(ProtobufReader(feature).get_bytes(3));
         const auto packed_values = list.read_next_field(1);) {
      for (ProtobufReader values(*packed_values); !values.empty();) {
        const uint64_t id = values.read_varint();
        if (id > std::numeric_limits<int32_t>::max()) {
          throw UserError(
              "{}: the feature '{}' contains {}, which is not a token id; check data.field",
              get_location(), feature_, static_cast<int64_t>(id));
        }
        ids_.push_back(static_cast<int32_t>(id));
      }
    }
  }

  std::string name_;
  io::DecompressingReader input_;
  std::string feature_, bytes_;
  std::vector<int32_t> ids_;
  int64_t record_number_ = 0;
};

}  // namespace

std::unique_ptr<TokenIdReader> open_tfrecord_reader(const Source& source,
                                                    const DataOptions& options) {
  return std::make_unique<TfRecordReader>(fetch(source), options.field);
}

}  // namespace tandem::data
