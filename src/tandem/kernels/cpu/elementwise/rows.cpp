#include "tandem/kernels/cpu/elementwise/rows.h"

#include <algorithm>
#include <cstring>

#include "tandem/core/integers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/elementwise/rows.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_FLATTEN void convert_rows(Matrix from, Matrix to, int64_t row_count, int64_t column_count) {
  dispatch_type(from.type, [&]<class From>(From) HWY_ATTR {
    dispatch_type(to.type, [&]<class To>(To) HWY_ATTR {
      for (int64_t row = 0; row < row_count; ++row) {
        for_each_vector(column_count, [&](auto slice) HWY_ATTR {
          slice.store(slice.load(from.row<From>(row)), to.row<To>(row));
        });
      }
    });
  });
}

HWY_FLATTEN void sum_rows(Matrix matrix, int64_t row_count, int64_t column_count, float* sums) {
  dispatch_type(matrix.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t row = 0; row < row_count; ++row) {
      for_each_vector(column_count, [&](auto slice) HWY_ATTR {
        slice.add_to(slice.load(matrix.row<T>(row)), sums);
      });
    }
  });
}

constexpr int kDotColumns = 4;

// The sums of a vector's blocks of four lanes.
template <class Tag>
HWY_INLINE hn::Vec128<float> reduce_to_four_lanes(Tag tag, hn::Vec<Tag> values) {
  if constexpr (hn::MaxLanes(tag) == kDotColumns) {
    return values;
  } else {
    const hn::Half<Tag> half;
    return reduce_to_four_lanes(half, hn::LowerHalf(half, values) + hn::UpperHalf(half, values));
  }
}

// Returns the horizontal sum of each vector, in the first lanes.
HWY_INLINE Floats reduce_each(const Floats (&sums)[kDotColumns]) {
  const auto add_pairs = [](auto tag, Floats first, Floats second) HWY_ATTR {
    const auto x = hn::BitCast(tag, first), y = hn::BitCast(tag, second);
    return hn::BitCast(kFloats, hn::InterleaveLower(tag, x, y)) +
           hn::BitCast(kFloats, hn::InterleaveUpper(tag, x, y));
  };
  const Floats mixed = add_pairs(hn::ScalableTag<double>(), add_pairs(kFloats, sums[0], sums[1]),
                                 add_pairs(kFloats, sums[2], sums[3]));
  return hn::ResizeBitCast(kFloats, reduce_to_four_lanes(kFloats, mixed));
}

// Upcoming rows of `b`, whose prefetches are distributed evenly over the work on the current rows.
struct PrefetchCursor {
  const std::byte* next;
  int64_t vectors_per_step;  // prefetched in each loop iteration
};

// Processes the rows of `a` in groups of `kRows`, and the remainder in smaller groups.
template <class T, int kRows>
HWY_INLINE void dot_columns(Matrix a, const T* const* b, GemmShape shape, const float* bias,
                            Matrix out, PrefetchCursor cursor) {
  constexpr hn::ScalableTag<T> kValues;
  int64_t row = 0;
  for (; row + kRows <= shape.m; row += kRows) {
    Floats sums[kRows][kDotColumns];
    for (auto& row_sums : sums) std::fill_n(row_sums, kDotColumns, splat(0));
    for_each_vector<hn::MaxLanes(kValues)>(shape.k, [&](auto slice) HWY_ATTR {
      for (int64_t j = 0; j < cursor.vectors_per_step; ++j, cursor.next += sizeof(Words))
        prefetch(cursor.next);
      HWY_UNROLL(4)
      for (int i = 0; i < kRows; ++i) {
        const Words x = hn::BitCast(kWords, slice.load_as(kValues, a.row<T>(row + i)));
        HWY_UNROLL(4)
        for (int j = 0; j < kDotColumns; ++j) {
          const Words y = hn::BitCast(kWords, slice.load_as(kValues, b[j]));
          sums[i][j] = multiply_add<T>(x, y, sums[i][j]);
        }
      }
    });
    const VectorSlice<false> slice{0, shape.n};
    HWY_UNROLL(4)
    for (int i = 0; i < kRows; ++i) {
      dispatch_type(out.type, [&]<class Out>(Out) HWY_ATTR {
        slice.store(slice.add_optional(reduce_each(sums[i]), bias), out.row<Out>(row + i));
      });
    }
  }
  if constexpr (kRows > 1) {
    shape.m -= row;
    dot_columns<T, kRows / 2>(a.at(row), b, shape, bias, out.at(row), cursor);
  }
}

HWY_FLATTEN void dot_rows_impl(Matrix a, Matrix b, GemmShape shape, const float* bias, Matrix out) {
  constexpr int kRows = HWY_REGISTERS / 8;
  const int64_t group_count = std::max<int64_t>(1, ceil_div(shape.m, kRows));
  dispatch_type(a.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t column = 0; column < shape.n; column += kDotColumns) {
      const int64_t count = std::min<int64_t>(kDotColumns, shape.n - column);
      const T* b_rows[kDotColumns];
      for (int64_t j = 0; j < kDotColumns; ++j)
        b_rows[j] = b.row<T>(column + std::min(j, count - 1));
      dot_columns<T, kRows>(
          a, b_rows, {shape.m, count, shape.k}, bias != nullptr ? bias + column : nullptr,
          out.at(0, column),
          {b.at(column + 2 * kDotColumns).data, ceil_div(kDotColumns, group_count)});
    }
  });
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(convert_rows);
HWY_EXPORT(sum_rows);
HWY_EXPORT(dot_rows_impl);

void convert(const Matrix& from, const Matrix& to, int64_t row_count, int64_t column_count) {
  HWY_DYNAMIC_DISPATCH(convert_rows)(from, to, row_count, column_count);
}

void set_zero(const Matrix& matrix, int64_t row_count, int64_t column_count) {
  for (int64_t row = 0; column_count > 0 && row < row_count; ++row) {
    std::memset(matrix.at(row).data, 0, column_count * get_element_size(matrix.type));
  }
}

void add_rows(const Matrix& matrix, int64_t row_count, int64_t column_count, float* sums) {
  HWY_DYNAMIC_DISPATCH(sum_rows)(matrix, row_count, column_count, sums);
}

void dot_rows(const Matrix& a, const Matrix& b, const GemmShape& shape, const float* bias,
              const Matrix& out) {
  HWY_DYNAMIC_DISPATCH(dot_rows_impl)(a, b, shape, bias, out);
}

}  // namespace tandem::kernels::cpu
#endif
