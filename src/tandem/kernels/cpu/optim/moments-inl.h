// Converts stored optimizer moments to and from floats. The include guard toggles as in simd-inl.h.
#if defined(TANDEM_KERNELS_CPU_MOMENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_MOMENTS_INL_H
#undef TANDEM_KERNELS_CPU_MOMENTS_INL_H
#else
#define TANDEM_KERNELS_CPU_MOMENTS_INL_H
#endif

#include "tandem/kernels/cpu/simd-inl.h"
#include "tandem/kernels/cpu/threads.h"
#include "tandem/kernels/update.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {

// One block of a moment as floats: the stored ones themselves, or a copy that `store` encodes.
template <bool kSigned>
class MomentBlock {
 public:
  HWY_INLINE MomentBlock(Moment moment, Range block) : size_(block.size()) {
    if (moment.scales == nullptr) {
      values_ = static_cast<float*>(moment.values) + block.begin;
      return;
    }
    indices_ = static_cast<uint8_t*>(moment.values) + block.begin;
    scale_ = moment.scales + block.begin / kMomentBlockSize;
    const Floats scale = splat(*scale_);
    for_each_vector(size_, [&](auto slice) HWY_ATTR {
      const auto index = hn::PromoteTo(kIntegers, slice.load_as(kBytes, indices_));
      slice.store(hn::GatherIndex(kFloats, kCodebook.data(), index) * scale, values_);
    });
  }
  MomentBlock(const MomentBlock&) = delete;

  HWY_INLINE float* values() const { return values_; }

  HWY_INLINE void store() const {
    if (scale_ == nullptr) return;
    Floats max_abs = splat(0);
    for_each_vector(size_, [&](auto slice) HWY_ATTR {
      max_abs = hn::Max(max_abs, hn::Abs(slice.load(values_)));
    });
    *scale_ = hn::ReduceMax(kFloats, max_abs);
    const Floats inverse = splat(*scale_ > 0 ? 1 / *scale_ : 0);
    for_each_vector(size_, [&](auto slice) HWY_ATTR {
      const auto index = hn::ConvertTo(kIntegers, find_nearest_code(slice.load(values_) * inverse));
      slice.store_as(kBytes, hn::DemoteTo(kBytes, index), indices_);
    });
  }

 private:
  static constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers{};
  static constexpr hn::Rebind<uint8_t, decltype(kFloats)> kBytes{};
  static constexpr std::array<float, 256> kCodebook = make_moment_codebook(kSigned);
  static constexpr int kZeroIndex = kSigned ? 127 : 0;

  // The index of the nearest code. Codes are evenly spaced within a decade, so only the decade
  // needs a search.
  static HWY_INLINE Floats find_nearest_code(Floats x) {
    const auto is_above_midpoint = [](Floats value, int index) HWY_ATTR {
      return value > splat((kCodebook[index - 1] + kCodebook[index]) / 2);
    };
    // A decade with n bins starts n codes after 0, or n - 1 in the unsigned codebook.
    constexpr int kShift = kSigned ? 0 : -1;
    const Floats magnitude = hn::Abs(x);
    Floats bin_count = splat(0), bins_per_unit = splat(0);
    float width = 0.9e-6F;
    HWY_UNROLL(kDecadeCount)
    for (int decade = 0; decade < kDecadeCount; ++decade, width *= 10) {
      const int count = (kSigned ? 1 : 2) << decade;
      const auto inside = is_above_midpoint(magnitude, kZeroIndex + count + kShift);
      bin_count = hn::IfThenElse(inside, splat(count), bin_count);
      bins_per_unit = hn::IfThenElse(inside, splat(count / width), bins_per_unit);
    }
    const Floats bin = hn::Floor(hn::MulSub(magnitude, bins_per_unit, bin_count * splat(1.0F / 9)));
    const Floats offset = hn::Max(bin_count + splat(kShift) + hn::Min(bin, bin_count - splat(1)),
                                  splat(kSigned ? 0 : 1));
    return hn::IfThenElse(is_above_midpoint(x, 255), splat(255),
                          splat(kZeroIndex) + hn::CopySign(offset, x));
  }

  HWY_ALIGN float copy_[kMomentBlockSize];
  int64_t size_;
  float* values_ = copy_;
  uint8_t* indices_ = nullptr;
  float* scale_ = nullptr;
};

}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
