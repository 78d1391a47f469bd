// GCC would keep each integer sum twice, once for each of its vector types, and run out of
// registers.
#ifndef __clang__
#pragma GCC optimize("no-tree-pre")
#endif

#include "tandem/kernels/cpu/gemm/tile.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/gemm/tile.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kWordsPerCacheLine = kCacheLineBytes / 4;
static_assert(kTileColumns % kPanelWidth == 0);

template <class Sum, int kRows, int kVectors, class Visit>
HWY_INLINE void for_each_sum(Sum (&sums)[kRows][kVectors], const Visit& visit) {
  HWY_UNROLL(8)
  for (int i = 0; i < kRows; ++i) {
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) visit(sums[i][j], i, VectorSlice<true>{j * kLanes, kLanes});
  }
}

// The addresses of a tile's operands, and their row strides in bytes.
struct Tile {
  const std::byte *a, *addend;
  std::byte* out;
  const uint32_t* b;
  int64_t a_stride, addend_stride, out_stride;
  int64_t words, columns;
  Type out_type;
  Prefetcher* prefetcher;
  Scales scales;

  const float* addend_row(int64_t i) const {
    return reinterpret_cast<const float*>(addend + i * addend_stride);
  }
  template <class T>
  T* out_row(int64_t i) const {
    return reinterpret_cast<T*>(out + i * out_stride);
  }
};

HWY_INLINE void prefetch_row(const std::byte* row, Type type) {
  for (int64_t i = 0; i < kPanelWidth * get_element_size(type); i += kCacheLineBytes)
    prefetch(row + i);
}

// Runs once per cache line of K, so that no burst of prefetches stalls the loads from the panel. It
// prefetches that cache line of the next `kRows` rows of `a`, and one row of this tile's addend or
// output.
template <int kRows>
HWY_INLINE void prefetch_tile(const Tile& tile, int64_t cache_line) {
  for (int i = 0; i < kRows; ++i)
    prefetch(tile.a + (kRows + i) * tile.a_stride + cache_line * kCacheLineBytes);
  if (cache_line < kRows) {
    if (tile.addend != nullptr)
      prefetch_row(tile.addend + cache_line * tile.addend_stride, Type::kFloat32);
  } else if (cache_line < 2 * kRows) {
    prefetch_row(tile.out + (cache_line - kRows) * tile.out_stride, tile.out_type);
  }
  tile.prefetcher->prefetch_lines(3);
}

// Stores a partial tile at the right edge, from sums[rows, kPanelWidth].
HWY_NOINLINE HWY_FLATTEN void store_edge(const Tile& tile, int64_t rows, const float* sums) {
  for (int64_t i = 0; i < rows; ++i) {
    const float* addend = tile.addend != nullptr ? tile.addend_row(i) : nullptr;
    for_each_vector(tile.columns, [&](auto slice) HWY_ATTR {
      const Floats sum = slice.add_optional(slice.load(sums + i * kPanelWidth), addend);
      tile.out_type == Type::kFloat32 ? slice.store(sum, tile.out_row<float>(i))
                                      : slice.store(sum, tile.out_row<BFloat16>(i));
    });
  }
}

// The `kRows` x `kVectors` accumulators stay in registers for all of K.
template <class T, int kRows, int kVectors>
HWY_NOINLINE HWY_FLATTEN void multiply_tile(const Tile& __restrict tile) {
  constexpr bool kScaled = hwy::IsSame<T, int8_t>();
  hwy::If<kScaled, Integers, Floats> totals[kRows][kVectors];
  for_each_sum(totals, [&](auto& total, int, [[maybe_unused]] auto slice) HWY_ATTR {
    if constexpr (kScaled) {
      total = slice.load_as(kIntegers, tile.scales.initial_sums);
    } else {
      total = splat(0);
    }
  });

  const std::byte* a = tile.a;
  const uint32_t* b = tile.b;
  const auto advance = [&](int64_t words) HWY_ATTR {
    for (const std::byte* end = a + 4 * words; a != end; a += 4, b += kPanelWidth) {
      for_each_sum(totals, [&](auto& total, int i, auto slice) HWY_ATTR {
        uint32_t left = 0;
        std::memcpy(&left, a + i * tile.a_stride, sizeof(left));
        total = multiply_add<T>(hn::Set(kWords, left), slice.load_as(kWords, b), total);
      });
    }
  };
  const int64_t cache_line_count = tile.prefetcher != nullptr ? tile.words / kWordsPerCacheLine : 0;
  for (int64_t cache_line = 0; cache_line < cache_line_count; ++cache_line) {
    prefetch_tile<kRows>(tile, cache_line);
    advance(kWordsPerCacheLine);
  }
  advance(tile.words - cache_line_count * kWordsPerCacheLine);

  Floats sums[kRows][kVectors];
  for_each_sum(sums, [&](Floats& sum, int i, auto slice) HWY_ATTR {
    const auto total = totals[i][slice.index / kLanes];
    if constexpr (kScaled) {
      sum = hn::ConvertTo(kFloats, total) * slice.load(tile.scales.right) *
            splat(tile.scales.left[i]);
    } else {
      sum = total;
    }
  });
  if (tile.columns < kVectors * kLanes) {
    float edge[kRows][kPanelWidth];
    for_each_sum(sums, [&](Floats sum, int i, auto slice) HWY_ATTR { slice.store(sum, edge[i]); });
    return store_edge(tile, kRows, edge[0]);
  }
  if (tile.addend != nullptr) {
    for_each_sum(sums, [&](Floats& sum, int i, auto slice)
                           HWY_ATTR { sum += slice.load(tile.addend_row(i)); });
  }
  const auto store = [&]<class Out>(Out) HWY_ATTR {
    for_each_sum(sums, [&](Floats sum, int i, auto slice)
                           HWY_ATTR { slice.store(sum, tile.out_row<Out>(i)); });
  };
  tile.out_type == Type::kFloat32 ? store(float{}) : store(BFloat16{});
}

template <class T, int kRows>
HWY_INLINE void multiply_rows(const Tile& tile) {
  tile.columns > kPanelWidth / 2 ? multiply_tile<T, kRows, kPanelVectors>(tile)
                                 : multiply_tile<T, kRows, kPanelVectors / 2>(tile);
}

void run_block_gemm_impl(const Matrix& a, const Panels& b, const GemmShape& shape,
                         const Matrix& addend, const Matrix& out, Prefetcher* prefetcher,
                         const Scales& scales) {
  Tile tile{.a_stride = a.row_bytes(),
            .addend_stride = addend.row_bytes(),
            .out_stride = out.row_bytes(),
            .words = scales.left != nullptr ? ceil_div(shape.k, 4) : count_words(a.type, shape.k),
            .out_type = out.type,
            .prefetcher = prefetcher};
  const auto run = [&]<class T>(T) HWY_ATTR {
    for (int64_t row = 0, height = 0; row < shape.m; row += height) {
      // With fewer than 4 rows, a tile has too few accumulators to hide latency, so 8 rows are
      // split as 4 + 4.
      const int64_t remaining_rows = shape.m - row;
      height = remaining_rows >= kTileRows && remaining_rows != 8 ? kTileRows
               : remaining_rows >= 4                              ? 4
                                                                  : 1;
      tile.a = a.at(row).data;
      for (int64_t column = 0; column < shape.n; column += kPanelWidth) {
        tile.addend = addend.at(row, column).data;
        tile.out = out.at(row, column).data;
        tile.b = b.words + column * b.k_word_count;
        tile.columns = std::min(kPanelWidth, shape.n - column);
        if constexpr (hwy::IsSame<T, int8_t>()) {
          tile.scales = {scales.left + row, scales.right + column, scales.initial_sums + column};
        }
        if (height == kTileRows) {
          multiply_rows<T, kTileRows>(tile);
        } else {
          height == 4 ? multiply_rows<T, 4>(tile) : multiply_rows<T, 1>(tile);
        }
      }
    }
  };
  scales.left != nullptr ? run(int8_t{}) : dispatch_type(a.type, run);
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(run_block_gemm_impl);

void run_block_gemm(const Matrix& a, const Panels& b, const GemmShape& shape, const Matrix& addend,
                    const Matrix& out, Prefetcher* prefetcher, const Scales& scales) {
  HWY_DYNAMIC_DISPATCH(run_block_gemm_impl)(a, b, shape, addend, out, prefetcher, scales);
}

}  // namespace tandem::kernels::cpu
#endif
