#include "tandem/kernels/cpu/gemm/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/gemm/pack.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

// A GEMM operand as a grid of 32-bit words in its matrix's orientation: [M or N, words], or [words,
// M or N] if `kTransposed`. In the latter, a word packs bfloat16 values from two rows.
template <class T, bool kTransposed>
struct WordGrid {
  static constexpr int64_t kPerWord = 4 / sizeof(T);
  static constexpr int64_t kRowsPerWord = kTransposed ? kPerWord : 1;
  static constexpr int64_t kColumnsPerWord = kPerWord / kRowsPerWord;

  int64_t get_height() const { return ceil_div(row_count, kRowsPerWord); }
  int64_t get_width() const { return ceil_div(column_count, kColumnsPerWord); }

  bool contains(int64_t row_end, int64_t column) const {
    return row_end * kRowsPerWord <= row_count &&
           (column + kLanes) * kColumnsPerWord <= column_count;
  }

  // Loads one vector of a row. Unless `kInside`, it may be out of bounds, where it reads zeros.
  template <bool kInside>
  HWY_INLINE Words load(int64_t row, int64_t column) const {
    const VectorSlice<kInside> slice{column * kColumnsPerWord,
                                     column_count - column * kColumnsPerWord};
    const auto load_row = [&](int64_t index) HWY_ATTR {
      if (!kInside && index >= row_count) return hn::Zero(kWords);
      if constexpr (kRowsPerWord == 1) {
        return hn::BitCast(kWords, slice.load_as(hn::ScalableTag<T>(), matrix.row<T>(index)));
      } else {
        const hn::Rebind<uint16_t, decltype(kWords)> uint16_tag;
        return hn::PromoteTo(kWords, slice.load_as(uint16_tag, matrix.row<uint16_t>(index)));
      }
    };
    if constexpr (kRowsPerWord == 1) return load_row(row);
    return load_row(2 * row) | hn::ShiftLeft<16>(load_row(2 * row + 1));
  }

  Matrix matrix;
  int64_t row_count, column_count;  // in values
};

// `get_address(row, column)` returns the destination of a vector of words.
template <class Grid, class GetAddress>
HWY_INLINE void copy_words(Grid grid, GetAddress get_address) {
  for (int64_t row = 0; row < grid.get_height(); ++row) {
    for (int64_t column = 0; column < grid.get_width(); column += kLanes) {
      const Words words = grid.contains(row + 1, column) ? grid.template load<true>(row, column)
                                                         : grid.template load<false>(row, column);
      hn::Store(words, kWords, get_address(row, column));
    }
  }
}

// Interleaving the two halves of a square log2(side) times transposes it.
template <int64_t kSide = kLanes>
HWY_INLINE void transpose(Words (&square)[kLanes]) {
  Words interleaved[kLanes];
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kLanes / 2; ++i) {
    interleaved[2 * i] = hn::InterleaveWholeLower(kWords, square[i], square[i + kLanes / 2]);
    interleaved[2 * i + 1] = hn::InterleaveWholeUpper(kWords, square[i], square[i + kLanes / 2]);
  }
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kLanes; ++i) square[i] = interleaved[i];
  if constexpr (kSide > 2) transpose<kSide / 2>(square);
}

template <class Grid, class GetAddress>
HWY_INLINE void transpose_words(Grid grid, GetAddress get_address) {
  for (int64_t row = 0; row < grid.get_height(); row += kLanes) {
    for (int64_t column = 0; column < grid.get_width(); column += kLanes) {
      Words square[kLanes];
      if (grid.contains(row + kLanes, column)) {
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kLanes; ++i) square[i] = grid.template load<true>(row + i, column);
      } else {
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kLanes; ++i) square[i] = grid.template load<false>(row + i, column);
      }
      transpose(square);
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) {
        if (column + i < grid.get_width())
          hn::Store(square[i], kWords, get_address(column + i, row));
      }
    }
  }
}

// Writes [words, mn_size] if `kByWord`, else [mn_size, words].
template <bool kByWord, class GetAddress>
HWY_INLINE void pack(GemmOperand from, int64_t mn_size, int64_t k, GetAddress get_address) {
  dispatch_type(from.matrix.type, [&]<class T>(T) HWY_ATTR {
    const WordGrid<T, false> grid{from.matrix, mn_size, k};
    const WordGrid<T, true> transposed_grid{from.matrix, k, mn_size};
    if constexpr (kByWord) {
      from.transposed ? copy_words(transposed_grid, get_address)
                      : transpose_words(grid, get_address);
    } else {
      from.transposed ? transpose_words(transposed_grid, get_address)
                      : copy_words(grid, get_address);
    }
  });
}

HWY_FLATTEN void pack_panels(GemmOperand from, int64_t mn_size, int64_t k, Panels to) {
  pack<true>(from, mn_size, k, [=](int64_t word, uint64_t mn_index) {
    return to.words + (mn_index / kPanelWidth * to.k_word_count + word) * kPanelWidth +
           mn_index % kPanelWidth;
  });
}

HWY_FLATTEN void pack_rows(GemmOperand from, int64_t mn_size, int64_t k, Matrix to) {
  pack<false>(from, mn_size, k, [=, stride = to.row_bytes()](int64_t mn_index, int64_t word) {
    return reinterpret_cast<uint32_t*>(to.data + mn_index * stride) + word;
  });
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(pack_panels);
HWY_EXPORT(pack_rows);

void pack_right(const GemmOperand& from, int64_t mn_size, int64_t k, const Panels& to) {
  HWY_DYNAMIC_DISPATCH(pack_panels)(from, mn_size, k, to);
}

void pack_left(const GemmOperand& from, int64_t mn_size, int64_t k, const Matrix& to) {
  HWY_DYNAMIC_DISPATCH(pack_rows)(from, mn_size, k, to);
}

}  // namespace tandem::kernels::cpu
#endif
