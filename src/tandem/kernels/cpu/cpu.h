#pragma once

#include <string>

#include "tandem/kernels/backend.h"

// Kernels for float32 and bfloat16. They use OpenMP threads, and are bitwise reproducible on the
// same machine with the same thread count.
namespace tandem::kernels::cpu {

Backend& get_backend();

// Whether the CPU multiplies bfloat16 in hardware. Without that, float32 is faster.
bool has_bfloat16();

// Whether the tiled GEMM is faster in int8 than this CPU's fastest bfloat16 GEMM.
bool has_fast_int8();

// Must be called before any kernel runs.
void disable_avx512();

// The name of the instruction set that the kernels chose.
std::string get_instruction_set();

// The measured multiply-add rate of all threads together, in FLOP/s. Takes under 0.1 s.
double measure_peak_flops(Type type);

}  // namespace tandem::kernels::cpu
