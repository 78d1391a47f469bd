#include <numeric>

#include "tandem/kernels/cpu/gemm/gemm.h"
#include "unit/kernels/fixture.h"

namespace tandem::kernels::cpu {
namespace {

using LinearTest = KernelTest;
TANDEM_KERNEL_SUITE(LinearTest);

TEST_P(LinearTest, ForwardAndBackwardMatchNaiveImplementation) {
  std::vector<Linear> shapes = {{type, 1, 1, 1},     {type, 0, 5, 3},     {type, 7, 333, 71},
                                {type, 23, 64, 10},  {type, 25, 1, 130},  {type, 44, 96, 160},
                                {type, 29, 801, 35}, {type, 26, 6, 1610}, {type, 2101, 9, 5}};
  for (int i = 0; i < 8; ++i)
    shapes.push_back({type, sample_size(80), sample_size(80), sample_size(80)});
  for (const Linear& op : shapes) {
    omp_set_num_threads(sample_size(3));
    const bool has_bias = sample_size(3) > 1;
    SCOPED_TRACE(testing::Message()
                 << op.token_count << " x " << op.in_features << " x " << op.out_features);
    Array x = make_random_array(type, op.token_count * op.in_features),
          weight = make_random_array(type, op.out_features * op.in_features);
    Array bias = make_random_array(type, op.out_features),
          d_y = make_random_array(type, op.token_count * op.out_features);
    Array y(type, op.token_count * op.out_features), d_x(type, op.token_count * op.in_features);
    Array d_weight = make_random_array(Type::kFloat32, op.out_features * op.in_features),
          d_bias = make_random_array(Type::kFloat32, op.out_features);

    const Doubles xs = x.to_doubles(), weights = weight.to_doubles(), d_ys = d_y.to_doubles();
    const Doubles biases = bias.to_doubles();
    Doubles ys(d_ys.size()), d_xs(xs.size());
    Doubles d_weights = d_weight.to_doubles(), d_biases = d_bias.to_doubles();
    for (int64_t t = 0; t < op.token_count; ++t) {
      for (int64_t o = 0; o < op.out_features; ++o) {
        ys[t * op.out_features + o] = has_bias ? biases[o] : 0;
        d_biases[o] += has_bias ? d_ys[t * op.out_features + o] : 0;
        for (int64_t i = 0; i < op.in_features; ++i) {
          ys[t * op.out_features + o] +=
              xs[t * op.in_features + i] * weights[o * op.in_features + i];
          d_xs[t * op.in_features + i] +=
              d_ys[t * op.out_features + o] * weights[o * op.in_features + i];
          d_weights[o * op.in_features + i] +=
              d_ys[t * op.out_features + o] * xs[t * op.in_features + i];
        }
      }
    }

    get_backend().linear(op, x.data(), weight.data(), has_bias ? bias.data() : nullptr, y.data());
    get_backend().linear_input_gradient(op, d_y.data(), weight.data(), d_x.data());
    get_backend().linear_weight_gradient(op, d_y.data(), x.data(), d_weight.floats(),
                                         has_bias ? d_bias.floats() : nullptr);
    EXPECT_TRUE(is_close(y, ys));
    EXPECT_TRUE(is_close(d_x, d_xs));
    EXPECT_TRUE(is_close(d_weight, d_weights));
    EXPECT_TRUE(is_close(d_bias, d_biases));
  }
}

TEST_P(LinearTest, TiledGemmMatchesOneDnnForAnyThreadCount) {
  if (type == Type::kBFloat16 && !has_bfloat16()) GTEST_SKIP() << "oneDNN may lack bfloat16 here";
  const GemmShape shape{131, 700, 790};
  Array a = make_random_array(type, shape.m * shape.k),
        b = make_random_array(type, shape.n * shape.k);
  Array bias = make_random_array(Type::kFloat32, shape.n);
  const Array initial_values = make_random_array(Type::kFloat32, shape.m * shape.n);
  for (const bool transposed : {false, true}) {
    const auto compute_result = [&](auto run_gemm, int thread_count) {
      Array out = initial_values;
      omp_set_num_threads(thread_count);
      run_gemm({{{type, a.data(), transposed ? shape.m : shape.k}, transposed},
                {{type, b.data(), transposed ? shape.n : shape.k}, transposed},
                shape,
                {Type::kFloat32, out.data(), shape.n},
                transposed ? nullptr : bias.floats(),
                transposed});
      return out;
    };
    Array tiled = compute_result(run_gemm_tiled, 1);
    EXPECT_TRUE(tiled == compute_result(run_gemm_tiled, 24));
    EXPECT_TRUE(is_close(tiled, compute_result(run_gemm_onednn, 1).to_doubles()));
  }
}

// Integers of magnitude up to 127, with -127 in every row of every block, are quantized exactly.
TEST_P(LinearTest, Int8IsExactForRepresentableValues) {
  if (type != Type::kBFloat16) return;
  std::vector<GemmShape> shapes = {{1, 1, 1}, {13, 130, 3}, {401, 70, 1610}, {8, 900, 801}};
  for (int i = 0; i < 8; ++i) shapes.push_back({sample_size(80), sample_size(80), sample_size(80)});
  for (const GemmShape& shape : shapes) {
    const bool transposed = sample_size(2) == 1;
    const auto make_operand = [&](int64_t mn_size) {
      Array values(type, mn_size * shape.k);
      for (int64_t mn_index = 0; mn_index < mn_size; ++mn_index) {
        for (int64_t k = 0; k < shape.k; ++k) {
          const float code = k % 16 == 0 ? -127 : sample_size(255) - 128;
          values.set(transposed ? k * mn_size + mn_index : mn_index * shape.k + k,
                     std::ldexp(code, -static_cast<int>(mn_index % 9)));
        }
      }
      return values;
    };
    Array a = make_operand(shape.m), b = make_operand(shape.n);
    const auto compute_result = [&](std::optional<Rounding> int8, int thread_count) {
      Array out(Type::kFloat32, shape.m * shape.n, 1);
      omp_set_num_threads(thread_count);
      run_gemm_tiled({{{type, a.data(), transposed ? shape.m : shape.k}, transposed},
                      {{type, b.data(), transposed ? shape.n : shape.k}, transposed},
                      shape,
                      {Type::kFloat32, out.data(), shape.n},
                      nullptr,
                      transposed,
                      int8});
      return out;
    };
    Array nearest = compute_result(Rounding::kNearest, 1);
    EXPECT_TRUE(is_close(nearest, compute_result(std::nullopt, 1).to_doubles()));
    EXPECT_TRUE(compute_result(Rounding::kStochastic, 1) ==
                compute_result(Rounding::kStochastic, 7));
  }
}

// As in a cross-entropy gradient: -1 at the target, and small probabilities that sum to 1.
TEST_P(LinearTest, Int8GradientsKeepSmallValuesAndNaN) {
  if (type != Type::kBFloat16) return;
  const Linear op{
      .type = type, .token_count = 64, .in_features = 1, .out_features = 701, .int8 = true};
  Array d_y(type, op.token_count * op.out_features), weight(type, op.out_features, 1),
      d_x(type, op.token_count);
  for (int64_t i = 0; i < op.token_count * op.out_features; ++i) {
    d_y.set(i, i % op.out_features == 0 ? -1 : 2 * RandomKey(1).uniform(i) / (op.out_features - 1));
  }
  d_y.set(5, NAN);
  get_backend().linear_input_gradient(op, d_y.data(), weight.data(), d_x.data());
  const Doubles sums = d_x.to_doubles();
  EXPECT_TRUE(std::isnan(sums[0]));
  EXPECT_NEAR(std::reduce(sums.begin() + 1, sums.end()) / (op.token_count - 1), 0, 0.05);
}

TEST_P(LinearTest, ReportsPeakFlopsAndInstructionSet) {
  const double rate = measure_peak_flops(type);
  EXPECT_TRUE(std::isfinite(rate) && rate > 0);
  EXPECT_TRUE(get_instruction_set().starts_with(hwy::TargetName(std::get<0>(GetParam()))));
}

}  // namespace
}  // namespace tandem::kernels::cpu
