#include "tandem/swarm/protocol/codec.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tandem/core/integers.h"
#include "tandem/kernels/cpu/optim/compress.h"
#include "tandem/kernels/update.h"

namespace tandem::swarm {
namespace {

namespace cpu = kernels::cpu;
using enum Codec;

constexpr int kQuantizationBucketCount = 256;

// An encoded chunk is a header of floats, followed by one element per value.
int64_t count_header_floats(const Chunk& chunk) {
  if (chunk.codec == kBlockwise8) return ceil_div(chunk.size, kernels::kMomentBlockSize);
  if (chunk.codec == kUniform8) return kQuantizationBucketCount;
  return chunk.codec == kFloat16 ? 1 : 0;
}

int64_t get_element_size(Codec codec) {
  if (codec == kNone) return sizeof(float);
  return codec == kFloat16 ? 2 : 1;
}

// The buckets span three standard deviations on each side of the mean, and each decodes to the mean
// of its values.
void quantize_to_buckets(std::span<const float> values, uint8_t* indices, float* means) {
  const cpu::MeanAndStd statistics = cpu::compute_mean_and_std(values.data(), std::ssize(values));
  const double width = 6 * statistics.std_dev / kQuantizationBucketCount;
  cpu::quantize_uniform8(values.data(), std::ssize(values), statistics.mean,
                         width > 1e-36 ? 1 / width : 0, indices);
  std::array<double, kQuantizationBucketCount> sums{};
  std::array<int32_t, kQuantizationBucketCount> counts{};
  for (size_t i = 0; i < values.size(); ++i) {
    sums[indices[i]] += values[i];
    ++counts[indices[i]];
  }
  for (int bucket = 0; bucket < kQuantizationBucketCount; ++bucket) {
    means[bucket] = sums[bucket] / std::max(1, counts[bucket]);
  }
}

}  // namespace

int64_t Chunk::get_encoded_size() const {
  return count_header_floats(*this) * sizeof(float) + size * get_element_size(codec);
}

Blob Chunk::encode(const float* values) const {
  std::string blob(get_encoded_size(), '\0');
  std::vector<float> header(count_header_floats(*this));
  auto* const elements = reinterpret_cast<uint8_t*>(blob.data()) + header.size() * sizeof(float);
  if (codec == kNone) std::memcpy(elements, values, blob.size());
  if (codec == kFloat16) header[0] = cpu::encode_fp16(values, size, elements);
  if (codec == kUniform8) quantize_to_buckets({values, values + size}, elements, header.data());
  if (codec == kBlockwise8) cpu::quantize_blockwise8(values, size, elements, header.data());
  std::copy_n(reinterpret_cast<const char*>(header.data()), header.size() * sizeof(float),
              blob.data());
  return Blob(std::move(blob));
}

void Chunk::decode(const Blob& blob, float* values) const {
  std::vector<float> header(count_header_floats(*this));
  const size_t header_bytes = header.size() * sizeof(float);
  blob.bytes().copy(reinterpret_cast<char*>(header.data()), header_bytes);
  const auto* const elements = reinterpret_cast<const uint8_t*>(blob.bytes().data()) + header_bytes;
  if (codec == kNone) std::memcpy(values, elements, blob.size());
  if (codec == kFloat16) cpu::decode_fp16(elements, size, header[0], values);
  if (codec == kUniform8) {
    std::transform(elements, elements + size, values, [&](uint8_t index) { return header[index]; });
  }
  if (codec == kBlockwise8) cpu::dequantize_blockwise8(elements, size, header.data(), values);
}

ChunkLayout make_chunk_layout(std::span<const int64_t> tensor_sizes, Codec codec) {
  // Enough chunks to distribute over many reducers, each large enough to amortize a message.
  const int64_t max_chunk_size = std::clamp<int64_t>(
      std::reduce(tensor_sizes.begin(), tensor_sizes.end()) / 1024, 1 << 14, 1 << 17);
  constexpr int64_t kMaxFloat16TensorSize = 1 << 16, kMin8BitTensorSize = 4096;
  ChunkLayout layout;
  int64_t offset = 0;
  bool can_extend_last_chunk = false;  // whether more tensors may be appended to it
  for (const int64_t size : tensor_sizes) {
    Codec tensor_codec = codec == kPowerSgd ? kFloat16 : codec;
    if (codec == kSizeAdaptive) tensor_codec = size > kMaxFloat16TensorSize ? kUniform8 : kFloat16;
    // With an 8-bit codec, tensors must not share a quantization scale.
    if (get_element_size(tensor_codec) == 1 && size < kMin8BitTensorSize) tensor_codec = kFloat16;
    const bool can_share_chunk = get_element_size(tensor_codec) > 1;
    if (can_extend_last_chunk && can_share_chunk && layout.back().size + size <= max_chunk_size) {
      layout.back().size += size;
    } else {
      const int64_t chunk_size = compute_balanced_chunk_size(size, max_chunk_size);
      for (int64_t position = 0; position < size; position += chunk_size) {
        layout.push_back({offset + position, std::min(chunk_size, size - position), tensor_codec});
      }
    }
    can_extend_last_chunk = can_share_chunk;
    offset += size;
  }
  return layout;
}

}  // namespace tandem::swarm
