// GEMM microkernels for blocks that fit in a core's cache, on the calling thread.
//
// K is measured in 32-bit words: one float, or two bfloat16 values that are adjacent in K, which
// one instruction multiplies and adds. An odd K is padded with a zero.
#pragma once

#include <cstdint>

#include "tandem/kernels/cpu/gemm/matrix.h"
#include "tandem/kernels/cpu/scratch.h"
#include "tandem/kernels/cpu/threads.h"

namespace tandem::kernels::cpu {

// Blocks whose dimensions are multiples of these need no padding, on any instruction set.
constexpr int64_t kTileRows = 6, kTileColumns = 64;

constexpr int64_t count_words(Type type, int64_t k) {
  return ceil_div(k * get_element_size(type), 4);
}

// A packed right operand: [panel, word of K, column in the panel]. A panel is as wide as a tile.
struct Panels {
  Panels(Scratch& scratch, Type type, int64_t max_n, int64_t max_k)
      : k_word_count(count_words(type, max_k)),
        words(scratch.allocate<uint32_t>(round_up(max_n, kTileColumns) * k_word_count)) {}

  int64_t k_word_count;
  uint32_t* words;
};

void pack_right(const GemmOperand& from, int64_t n, int64_t k, const Panels& to);

// Copies to [m, k], in a Scratch matrix of the same type.
void pack_left(const GemmOperand& from, int64_t m, int64_t k, const Matrix& to);

// Prefetches a block of a GEMM operand incrementally.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const GemmOperand& operand, int64_t mn_size, int64_t k)
      : row_(operand.matrix.data),
        stride_(operand.matrix.row_bytes()),
        width_((operand.transposed ? mn_size : k) * get_element_size(operand.matrix.type)),
        rows_(operand.transposed ? k : mn_size) {}

  void prefetch_lines(int64_t cache_line_count = INT64_MAX) {
    for (; cache_line_count > 0 && rows_ > 0; --cache_line_count) {
      prefetch(row_ + offset_);
      offset_ += kCacheLineBytes;
      if (offset_ < width_) continue;
      offset_ = 0;
      row_ += stride_;
      --rows_;
    }
  }

 private:
  const std::byte* row_ = nullptr;
  int64_t stride_ = 0, width_ = 0, rows_ = 0, offset_ = 0;
};

// The dequantization parameters of an int8 GEMM. See quantize.h.
struct Scales {
  const float *left = nullptr, *right = nullptr;  // one per left row and per right column
  const int32_t* initial_sums = nullptr;          // one per column
};

// out = a b' + addend. Rows of `a` are read in full words, so an odd K needs a trailing zero.
// `addend` is float32, may alias `out`, and is treated as zero if it is empty. Pass a `prefetcher`
// if the matrices are not in the cache: each tile then prefetches them and advances `prefetcher`.
// With `scales`, each word of `a` and `b` is four 8-bit integers.
void run_block_gemm(const Matrix& a, const Panels& b, const GemmShape& shape, const Matrix& addend,
                    const Matrix& out, Prefetcher* prefetcher = nullptr, const Scales& scales = {});

}  // namespace tandem::kernels::cpu
