#pragma once

namespace tandem::kernels {

enum class Type { kFloat32, kBFloat16, kFloat16 };

}  // namespace tandem::kernels
