#include "tandem/swarm/protocol/compressor.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tandem/kernels/cpu/optim/compress.h"
#include "tandem/kernels/cpu/threads.h"

namespace tandem::swarm {
namespace {

namespace cpu = kernels::cpu;

void decode_chunks(const ChunkLayout& layout, const ChunkedBuffer& chunks, float* values) {
  cpu::parallel_for(std::ssize(layout),
                    [&](int64_t i) { layout[i].decode(chunks[i], values + layout[i].offset); });
}

Compressor::EncodedUpdate encode_chunks(const ChunkLayout& layout, const float* values) {
  ChunkedBuffer chunks(layout.size());
  std::vector<double> squared_norms(layout.size());
  cpu::parallel_for(std::ssize(layout), [&](int64_t i) {
    squared_norms[i] = cpu::sum_squares(values + layout[i].offset, layout[i].size);
    if (std::isfinite(squared_norms[i])) chunks[i] = layout[i].encode(values + layout[i].offset);
  });
  const double norm = std::sqrt(std::reduce(squared_norms.begin(), squared_norms.end()));
  // The limit is far below the largest float, so that sums of updates are finite too.
  return norm < 1e30 ? Compressor::EncodedUpdate{std::move(chunks), norm}
                     : Compressor::EncodedUpdate();
}

}  // namespace

Compressor::Compressor(const std::vector<Shape>& tensors,
                       const train::SwarmOptions::Shared& options, int64_t round_count)
    : round_count_(round_count),
      fragment_count_(options.fragments),
      is_low_rank_(options.codec == Codec::kPowerSgd),
      has_error_feedback_(options.codec != Codec::kNone && options.codec != Codec::kFloat16) {
  for (const auto& [rows, columns] : tensors) {
    TensorInfo& tensor = tensors_.emplace_back(TensorInfo{size_, rows * columns, bases_size_});
    size_ += tensor.size;
    if (const LowRank low_rank{rows, columns, options.powersgd_rank};
        is_low_rank_ && low_rank.is_compressive()) {
      tensor.low_rank = low_rank;
      bases_size_ += low_rank.get_basis_size();
    }
  }
  const auto add_layout = [&](Range range, int64_t round) {
    std::vector<int64_t> sizes;
    for (const TensorInfo& tensor : tensors_) {
      const int64_t size = range.intersect({tensor.offset, tensor.offset + tensor.size}).size();
      if (size > 0)
        sizes.push_back(tensor.low_rank ? tensor.low_rank->get_factor_size(round) : size);
    }
    layouts_.push_back(make_chunk_layout(sizes, options.codec));
  };
  for (int64_t round = 1; round <= (is_low_rank_ ? 2 : fragment_count_); ++round) {
    add_layout(distributed::partition_range(size_, (round - 1) % fragment_count_, fragment_count_),
               round);
  }
  add_layout({0, size_}, round_count);
}

// The last round averages all fragments, so that all peers end with the same model.
Range Compressor::get_range(int64_t round) const {
  if (round == round_count_) return {0, size_};
  return distributed::partition_range(size_, (round - 1) % fragment_count_, fragment_count_);
}

const ChunkLayout& Compressor::get_layout(int64_t round) const {
  return round == round_count_ ? layouts_.back() : layouts_[(round - 1) % (layouts_.size() - 1)];
}

int64_t Compressor::get_message_size(int64_t round) const {
  return get_layout(round).back().offset + get_layout(round).back().size;
}

template <typename Visit>
void Compressor::for_each_message_tensor(int64_t round, const Visit& visit) const {
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors_) {
    visit(tensor, offset);
    offset += tensor.low_rank ? tensor.low_rank->get_factor_size(round) : tensor.size;
  }
}

std::span<float> Compressor::get_bases() {
  if (std::ssize(bases_) == bases_size_) return bases_;
  bases_.resize(bases_size_);
  for (const TensorInfo& tensor : tensors_) {
    if (!tensor.low_rank) continue;
    const std::vector<float> zeros(tensor.low_rank->get_factor_size(0));
    tensor.low_rank->update_basis(0, zeros.data(), RandomKey(tensor.offset),
                                  &bases_[tensor.basis_offset]);
  }
  return bases_;
}

std::vector<float> Compressor::decode_values(int64_t round, const ChunkedBuffer& chunks) const {
  std::vector<float> message(get_message_size(round));
  decode_chunks(get_layout(round), chunks, message.data());
  return message;
}

void Compressor::expand_message(int64_t round, const std::vector<float>& message, float sign,
                                float* values) {
  for_each_message_tensor(round, [&](const TensorInfo& tensor, int64_t offset) {
    if (tensor.low_rank) {
      tensor.low_rank->expand(&get_bases()[tensor.basis_offset], &message[offset], sign,
                              values + tensor.offset);
    } else {
      cpu::add_scaled(&message[offset], tensor.size, sign, values + tensor.offset);
    }
  });
}

Compressor::EncodedUpdate Compressor::encode_update(int64_t round, const float* update) {
  const ChunkLayout& chunks = get_layout(round);
  if (!has_error_feedback_) return encode_chunks(chunks, update);

  const Range round_range = get_range(round);
  errors_.resize(size_);
  pending_errors_.resize(round_range.size());
  float* const residual = pending_errors_.data();
  std::transform(update, update + round_range.size(), &errors_[round_range.begin], residual,
                 std::plus());
  if (!is_low_rank_) {
    EncodedUpdate encoded = encode_chunks(chunks, residual);
    cpu::parallel_for(std::ssize(encoded.chunks), [&](int64_t i) {
      std::vector<float> decoded(chunks[i].size);
      chunks[i].decode(encoded.chunks[i], decoded.data());
      cpu::add_scaled(decoded.data(), chunks[i].size, -1, residual + chunks[i].offset);
    });
    return encoded;
  }

  std::vector<float> message(get_message_size(round));
  for_each_message_tensor(round, [&](const TensorInfo& tensor, int64_t offset) {
    if (tensor.low_rank) {
      tensor.low_rank->project(round, residual + tensor.offset, &get_bases()[tensor.basis_offset],
                               &message[offset]);
    } else {
      std::copy_n(residual + tensor.offset, tensor.size, &message[offset]);
    }
  });
  EncodedUpdate encoded = encode_chunks(chunks, message.data());
  if (round % 2 == 0 && !encoded.chunks.empty())
    expand_message(round, decode_values(round, encoded.chunks), -1, residual);
  return encoded;
}

void Compressor::decode_sum(int64_t round, const ChunkedBuffer& sums, bool is_included,
                            float* sum) {
  const bool produces_sum = !is_low_rank_ || round % 2 == 0;
  if (has_error_feedback_ && is_included && produces_sum)
    std::ranges::copy(pending_errors_, &errors_[get_range(round).begin]);
  if (!is_low_rank_) return decode_chunks(get_layout(round), sums, sum);

  const std::vector<float> message = decode_values(round, sums);
  if (produces_sum) {
    std::fill_n(sum, size_, 0);
    expand_message(round, message, 1, sum);
  }
  for_each_message_tensor(round, [&](const TensorInfo& tensor, int64_t offset) {
    if (!tensor.low_rank) return;
    tensor.low_rank->update_basis(round, &message[offset], RandomKey(tensor.offset) / round,
                                  &get_bases()[tensor.basis_offset]);
  });
}

}  // namespace tandem::swarm
