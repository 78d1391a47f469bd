// The CPU kernels on the shapes of GPT-2 124M, of a tiny model and of generation. The first
// argument of a benchmark is 1 for bfloat16 and 0 for float32.
#include <benchmark/benchmark.h>
#include <hwy/base.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "tandem/kernels/cpu/cpu.h"
#include "tandem/kernels/cpu/gemm/gemm.h"
#include "tandem/kernels/cpu/scratch.h"

namespace tandem::kernels::cpu {
namespace {

using benchmark::State;

// The arrays of one benchmark, in huge pages.
class Arrays {
 public:
  explicit Arrays(const State& state)
      : type(state.range(0) != 0 ? Type::kBFloat16 : Type::kFloat32) {}

  float* make_floats(int64_t size) { return make_random<float>(size); }
  void* make_values(int64_t size) {
    return type == Type::kFloat32 ? static_cast<void*>(make_floats(size))
                                  : make_random<hwy::bfloat16_t>(size);
  }

  Dropout make_dropout(bool active, int64_t token_count) {
    if (!active) return {};
    return {.token_keys = reinterpret_cast<uint32_t*>(make_floats(token_count)),
            .salt = 1,
            .threshold = UINT32_MAX / 10,
            .scale = 1 / 0.9F};
  }

  const Type type;

 private:
  template <class T>
  T* make_random(int64_t size) {
    T* array = scratch_.allocate<T>(size);
    for (int64_t i = 0; i < size; ++i) {
      array[i] = hwy::ConvertScalarTo<T>(static_cast<int32_t>(mix32(++random_counter_)) * 0x1p-31F);
    }
    return array;
  }

  Scratch scratch_;
  uint32_t random_counter_ = 0;
};

// On a shared machine the fastest iteration is less noisy than the mean, so rates are based on it.
void measure_best_time(State& state, const std::function<void()>& run) {
  using Clock = std::chrono::steady_clock;
  std::chrono::duration<double, std::milli> best = Clock::duration::max();
  while (state.KeepRunning()) {
    const auto start = Clock::now();
    run();
    best = std::min<decltype(best)>(best, Clock::now() - start);
  }
  state.counters["best_ms"] = best.count();
}

void report_rate(State& state, const std::string& unit, double per_iteration) {
  state.counters[unit + "/s"] = 1000 * per_iteration / state.counters["best_ms"];
}

void set_timing_options(benchmark::Benchmark* run) {
  run->UseRealTime()->Unit(benchmark::kMillisecond);
}

enum class Pass { kForward, kInputGradient, kWeightGradient };

void gemm(State& state, void (*run_gemm)(const Gemm&), Pass pass) {
  Arrays arrays(state);
  const int64_t token_count = state.range(1), in = state.range(2), out = state.range(3);
  const Matrix x(arrays.type, arrays.make_values(token_count * in), in);
  const Matrix y(arrays.type, arrays.make_values(token_count * out), out);
  const Matrix weight(arrays.type, arrays.make_values(out * in), in);
  const Matrix d_weight(Type::kFloat32, arrays.make_floats(out * in), in);
  const Gemm gemms[] = {{{x}, {weight}, {token_count, out, in}, y},
                        {{y}, {weight, true}, {token_count, in, out}, x},
                        {.a = {y, true},
                         .b = {x, true},
                         .shape = {out, in, token_count},
                         .out = d_weight,
                         .accumulate = true}};
  measure_best_time(state, [&] { run_gemm(gemms[static_cast<int>(pass)]); });
  report_rate(state, "FLOP", 2.0 * token_count * in * out);
}

void add_layer_arguments(benchmark::Benchmark* run) {
  set_timing_options(run->ArgNames({"bf16", "tokens", "in", "out"}));
  for (const int64_t bf16 : {1, 0}) {
    run->Args({bf16, 2048, 768, 2304})->Args({bf16, 2048, 768, 768});
    run->Args({bf16, 2048, 768, 3072})->Args({bf16, 2048, 3072, 768});
    run->Args({bf16, 1024, 768, 50304})->Args({bf16, 4096, 256, 1024});
  }
}
BENCHMARK_CAPTURE(gemm, tiled_forward, run_gemm_tiled, Pass::kForward)->Apply(add_layer_arguments);
BENCHMARK_CAPTURE(gemm, tiled_input, run_gemm_tiled, Pass::kInputGradient)
    ->Apply(add_layer_arguments);
BENCHMARK_CAPTURE(gemm, tiled_weight, run_gemm_tiled, Pass::kWeightGradient)
    ->Apply(add_layer_arguments);
BENCHMARK_CAPTURE(gemm, onednn_forward, run_gemm_onednn, Pass::kForward)
    ->Apply(add_layer_arguments);
BENCHMARK_CAPTURE(gemm, onednn_input, run_gemm_onednn, Pass::kInputGradient)
    ->Apply(add_layer_arguments);
BENCHMARK_CAPTURE(gemm, onednn_weight, run_gemm_onednn, Pass::kWeightGradient)
    ->Apply(add_layer_arguments);

void linear_small_batch(State& state) {
  Arrays arrays(state);
  const Linear op{.type = arrays.type,
                  .token_count = state.range(1),
                  .in_features = 768,
                  .out_features = 50304};
  const void* x = arrays.make_values(op.token_count * op.in_features);
  const void* weight = arrays.make_values(op.out_features * op.in_features);
  void* y = arrays.make_values(op.token_count * op.out_features);
  measure_best_time(state, [&] { get_backend().linear(op, x, weight, nullptr, y); });
  report_rate(state, "bytes", op.out_features * op.in_features * get_element_size(op.type));
}
BENCHMARK(linear_small_batch)
    ->ArgNames({"bf16", "tokens"})
    ->ArgsProduct({{1, 0}, {1, 4, 16, 24, 25}})
    ->Apply(set_timing_options);

void attention(State& state, bool backward) {
  Arrays arrays(state);
  const int64_t sequence_count = state.range(1), query_length = state.range(2),
                key_length = state.range(3);
  const int64_t head_count = state.range(4), size = 64, width = head_count * size,
                token_count = sequence_count * key_length;
  std::vector<Segment> segments(sequence_count);
  for (int64_t i = 0; i < sequence_count; ++i)
    segments[i] = {i * query_length, query_length, i * key_length, key_length};
  const Matrix qkv(arrays.type, arrays.make_values(token_count * 3 * width), 3 * width);
  const Matrix d_qkv(arrays.type, arrays.make_values(token_count * 3 * width), 3 * width);
  const auto get_heads = [&](Matrix matrix, int index) {
    return Heads{matrix.at(0, index * width).data, matrix.stride};
  };
  const Heads out{arrays.make_values(token_count * width), width},
      d_out{arrays.make_values(token_count * width), width};
  const Attention op{.type = arrays.type,
                     .head_count = head_count,
                     .head_size = size,
                     .segments = segments,
                     .causal = true,
                     .scale = 0.125F,
                     .dropout = arrays.make_dropout(state.range(5) != 0, token_count),
                     .q = get_heads(qkv, 0),
                     .k = get_heads(qkv, 1),
                     .v = get_heads(qkv, 2),
                     .out = out,
                     .saved_statistics = arrays.make_floats(token_count * head_count)};
  get_backend().attention(op);
  measure_best_time(state, [&] {
    backward ? get_backend().attention_backward(op, d_out, get_heads(d_qkv, 0), get_heads(d_qkv, 1),
                                                get_heads(d_qkv, 2))
             : get_backend().attention(op);
  });
  const double pairs = sequence_count * query_length * (key_length - (query_length - 1) / 2.0);
  report_rate(state, "FLOP", (backward ? 10 : 4) * pairs * width);
}

void add_attention_arguments(benchmark::Benchmark* run) {
  set_timing_options(run->ArgNames({"bf16", "sequences", "queries", "keys", "heads", "dropout"}));
  run->Args({1, 2, 1024, 1024, 12, 0})->Args({1, 2, 1024, 1024, 12, 1});
  run->Args({0, 2, 1024, 1024, 12, 0})->Args({1, 16, 256, 256, 4, 0});
  run->Args({1, 55, 37, 37, 12, 0})->Args({1, 1, 8192, 8192, 2, 0});
}
BENCHMARK_CAPTURE(attention, forward, false)
    ->Apply(add_attention_arguments)
    ->Args({1, 8, 1, 500, 12, 0});
BENCHMARK_CAPTURE(attention, backward, true)->Apply(add_attention_arguments);

constexpr int64_t kTokenCount = 2048, kWidth = 768;

void norm(State& state, bool backward) {
  Arrays arrays(state);
  const int64_t size = kTokenCount * kWidth;
  const Norm op{.type = arrays.type,
                .token_count = kTokenCount,
                .width = kWidth,
                .subtract_mean = true,
                .eps = 1e-5F,
                .weight = arrays.make_floats(kWidth),
                .dropout = arrays.make_dropout(state.range(1) != 0, kTokenCount)};
  const NormForward x{arrays.make_floats(size),        arrays.make_values(size),
                      arrays.make_floats(kWidth),      arrays.make_floats(kWidth),
                      arrays.make_floats(size),        arrays.make_values(size),
                      arrays.make_floats(kTokenCount), arrays.make_floats(kTokenCount)};
  float* d_sum = arrays.make_floats(size);
  const NormBackward d{arrays.make_values(size),
                       d_sum,
                       x.sum,
                       x.mean,
                       x.rstd,
                       d_sum,
                       arrays.make_values(size),
                       arrays.make_floats(kWidth),
                       arrays.make_floats(kWidth),
                       arrays.make_floats(kWidth)};
  get_backend().norm(op, x);
  measure_best_time(
      state, [&] { backward ? get_backend().norm_backward(op, d) : get_backend().norm(op, x); });
}

void add_dropout_arguments(benchmark::Benchmark* run) {
  set_timing_options(run->ArgNames({"bf16", "dropout"})->Args({1, 0})->Args({1, 1}));
}
BENCHMARK_CAPTURE(norm, forward, false)->Apply(add_dropout_arguments);
BENCHMARK_CAPTURE(norm, backward, true)->Apply(add_dropout_arguments);

void add_type_arguments(benchmark::Benchmark* run) {
  set_timing_options(run->ArgName("bf16")->Arg(1)->Arg(0));
}

void peak(State& state) {
  const Arrays arrays(state);
  double best = 0;
  while (state.KeepRunning()) best = std::max(best, measure_peak_flops(arrays.type));
  state.counters["FLOP/s"] = best;
}
BENCHMARK(peak)->Apply(add_type_arguments);

void gelu(State& state, bool backward) {
  Arrays arrays(state);
  const int64_t width = 4 * kWidth, size = kTokenCount * width;
  const Activation op{arrays.type,
                      kTokenCount,
                      width,
                      ActivationKind::kGeluTanh,
                      arrays.make_values(size),
                      arrays.make_floats(width)};
  void* out = arrays.make_values(size);
  float* d_bias = arrays.make_floats(width);
  measure_best_time(state, [&] {
    backward ? get_backend().activation_backward(op, out, out, d_bias)
             : get_backend().activation(op, out);
  });
}
BENCHMARK_CAPTURE(gelu, forward, false)->Apply(add_type_arguments);
BENCHMARK_CAPTURE(gelu, backward, true)->Apply(add_type_arguments);

void cross_entropy(State& state) {
  Arrays arrays(state);
  const int64_t rows = 1024, stride = 50304;
  const std::vector<int32_t> targets(rows, 11);
  const CrossEntropy op{.type = arrays.type,
                        .row_count = rows,
                        .class_count = 50257,
                        .stride = stride,
                        .logits = arrays.make_values(rows * stride),
                        .targets = targets.data(),
                        .losses = arrays.make_floats(rows),
                        .compute_gradient = true,
                        .gradient_scale = 1};
  measure_best_time(state, [&] { get_backend().cross_entropy(op); });
}
BENCHMARK(cross_entropy)->Apply(add_type_arguments);

constexpr int64_t kParameterCount = 124'000'000;

void sum_squares(State& state) {
  Arrays arrays(state);
  const float* values = arrays.make_floats(kParameterCount);
  double sum = 0;
  measure_best_time(state, [&] { get_backend().sum_squares(values, kParameterCount, &sum); });
  report_rate(state, "bytes", 4.0 * kParameterCount);
}
BENCHMARK(sum_squares)->ArgName("bf16")->Arg(0)->Apply(set_timing_options);

void adamw(State& state) {
  Arrays arrays(state);
  const auto make_floats = [&] { return arrays.make_floats(kParameterCount); };
  const AdamW op{.type = arrays.type,
                 .size = kParameterCount,
                 .master = make_floats(),
                 .compute = arrays.make_values(kParameterCount),
                 .gradient = make_floats(),
                 .first_moment = make_floats(),
                 .second_moment = make_floats(),
                 .gradient_scale = 1,
                 .lr = 1e-3F,
                 .beta1 = 0.9F,
                 .beta2 = 0.95F,
                 .eps = 1e-8F,
                 .weight_decay = 0.1F,
                 .one_minus_beta1 = 0.1F,
                 .one_minus_beta2 = 0.05F,
                 .bias_correction1 = 1,
                 .bias_correction2 = 1};
  for (int64_t i = 0; i < kParameterCount; ++i) op.second_moment[i] = std::abs(op.second_moment[i]);
  measure_best_time(state, [&] { get_backend().adamw(op); });
  report_rate(state, "bytes", (32.0 + get_element_size(op.type)) * kParameterCount);
}
BENCHMARK(adamw)->ArgName("bf16")->Arg(1)->Apply(set_timing_options);

}  // namespace
}  // namespace tandem::kernels::cpu
