#include "tandem/data/sampling/concatenated_dataset.h"

#include <algorithm>
#include <span>

#include "tandem/core/integers.h"
#include "tandem/data/sampling/permutation.h"

namespace tandem::data {
namespace {

// These determine the order of the sequences, so changing them breaks resumption of stored runs.
constexpr int64_t kTokensPerBlock = 1 << 15;
constexpr int64_t kBlocksPerWindow = 256;

struct ConcatenatedDataset final : SequenceDataset {
  ConcatenatedDataset(TokenRange range, int64_t length, bool isolate_documents)
      : tokens(std::move(range)),
        length(length),
        isolate_documents(isolate_documents),
        input_count(isolate_documents ? tokens.get_text_size()
                                      : std::max<int64_t>(0, tokens.get_full_span().size - 1)),
        sequence_count(ceil_div(input_count, length)) {}

  std::string get_fingerprint() const override { return tokens.compute_fingerprint(); }
  DatasetCounts get_counts() const override {
    return {.document_count = tokens.get_stored_document_count(),
            .target_count = input_count,
            .sequence_count = sequence_count};
  }
  std::unique_ptr<Sampler> make_sampler(RandomKey key, bool shuffle) const override;

  // Appends the spans that make up the `index`th chunk of `size` inputs.
  void find_chunk_spans(int64_t index, int64_t size, std::vector<TokenSpan>& spans) const {
    const int64_t begin = index * size, end = std::min(begin + size, input_count);
    if (isolate_documents) return tokens.find_text_spans(begin, end, spans);
    append_span({tokens.get_full_span().offset + begin, end - begin}, spans);
  }

  // Returns a sequence with one segment per span.
  PackedSequence read_sequence(std::span<const TokenSpan> spans) const {
    PackedSequence sequence;
    for (const auto [offset, size] : spans) {
      tokens.append({offset, size}, sequence.inputs);
      tokens.append({offset + 1, size}, sequence.targets);
      sequence.segment_lengths.push_back(static_cast<int32_t>(size));
    }
    return sequence;
  }

  TokenRange tokens;
  int64_t length;
  bool isolate_documents;
  int64_t input_count, sequence_count;
};

class ShuffledSampler final : public Sampler {
 public:
  ShuffledSampler(const ConcatenatedDataset& dataset, RandomKey key)
      : dataset_(dataset),
        key_(key),
        sequences_per_block_(ceil_div(kTokensPerBlock, dataset.length)) {}

  PackedSequence get_sequence(int64_t global_index) override {
    const int64_t epoch = global_index / dataset_.sequence_count,
                  index = global_index % dataset_.sequence_count;
    const int64_t sequences_per_window = kBlocksPerWindow * sequences_per_block_,
                  window = index / sequences_per_window;
    if (epoch != epoch_ || window != window_) build_window_layout(epoch, window);
    // A short sequence stays last in the epoch.
    const int64_t full_sequence_count =
        std::min(sequences_per_window,
                 dataset_.input_count / dataset_.length - window * sequences_per_window);
    int64_t index_in_window = index % sequences_per_window;
    if (index_in_window < full_sequence_count)
      index_in_window =
          permute(index_in_window, full_sequence_count, key_ / epoch / "rows" / window);
    return dataset_.read_sequence({spans_.begin() + sequence_starts_[index_in_window],
                                   spans_.begin() + sequence_starts_[index_in_window + 1]});
  }

 private:
  std::vector<TokenSpan> find_window_spans(int64_t epoch, int64_t window) const {
    const int64_t block_size = sequences_per_block_ * dataset_.length,
                  full_block_count = dataset_.input_count / block_size;
    // A short last block is not permuted, so that all windows but the last have equal size.
    std::vector<int64_t> blocks;
    for (int64_t slot = window * kBlocksPerWindow;
         std::ssize(blocks) < kBlocksPerWindow && slot * block_size < dataset_.input_count;
         ++slot) {
      blocks.push_back(slot < full_block_count
                           ? permute(slot, full_block_count, key_ / epoch / "blocks")
                           : slot);
    }
    // In stored order, adjacent blocks rejoin the document that spans them.
    std::ranges::sort(blocks);
    std::vector<TokenSpan> spans;
    for (const int64_t block : blocks) dataset_.find_chunk_spans(block, block_size, spans);
    // Without document isolation, each span covers complete sequences and must stay aligned with
    // them.
    if (dataset_.isolate_documents) shuffle(spans, key_ / epoch / "documents" / window);
    return spans;
  }

  void build_window_layout(int64_t epoch, int64_t window) {
    spans_.clear();
    sequence_starts_.clear();
    int64_t capacity = 0;
    for (auto [offset, size] : find_window_spans(epoch, window)) {
      while (size > 0) {
        if (capacity == 0) {
          sequence_starts_.push_back(spans_.size());
          capacity = dataset_.length;
        }
        const int64_t span_size = std::min(size, capacity);
        spans_.push_back({offset, span_size});
        offset += span_size;
        size -= span_size;
        capacity -= span_size;
      }
    }
    sequence_starts_.push_back(spans_.size());
    epoch_ = epoch;
    window_ = window;
  }

  const ConcatenatedDataset& dataset_;
  RandomKey key_;
  int64_t sequences_per_block_;

  // The current window: sequence s is spans_[sequence_starts_[s] .. sequence_starts_[s + 1]).
  int64_t epoch_ = -1, window_ = -1;
  std::vector<TokenSpan> spans_;
  std::vector<size_t> sequence_starts_;
};

std::unique_ptr<Sampler> ConcatenatedDataset::make_sampler(RandomKey key, bool shuffle) const {
  if (shuffle) return std::make_unique<ShuffledSampler>(*this, key);
  return make_stateless_sampler([this](int64_t global_index) {
    std::vector<TokenSpan> spans;
    find_chunk_spans(global_index % sequence_count, length, spans);
    return read_sequence(spans);
  });
}

}  // namespace

std::shared_ptr<const SequenceDataset> make_concatenated_dataset(TokenRange tokens, int64_t length,
                                                                 bool isolate_documents) {
  return std::make_shared<ConcatenatedDataset>(std::move(tokens), length, isolate_documents);
}

}  // namespace tandem::data
