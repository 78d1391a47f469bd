#include <sys/mman.h>

#include <numbers>

#include "unit/kernels/fixture.h"

namespace tandem::kernels::cpu {
namespace {

using ElementwiseTest = KernelTest;
TANDEM_KERNEL_SUITE(ElementwiseTest);

constexpr Type kFloat = Type::kFloat32;

TEST_P(ElementwiseTest, Embedding) {
  const int32_t ids[] = {3, 0, 3, 4, 3, 1}, positions[] = {0, 1, 2, 0, 1, 2};
  const Embedding op{.type = Type::kFloat32,
                     .token_count = 6,
                     .width = 37,
                     .ids = ids,
                     .positions = positions,
                     .dropout = make_dropout(6)};
  Array tokens = make_random_array(kFloat, 5 * 37),
        position_embedding = make_random_array(kFloat, 3 * 37);
  Array out(kFloat, 6 * 37), d_out = make_random_array(kFloat, 6 * 37);
  Doubles expected_out(6 * 37), expected_token_gradient = tokens.to_doubles(),
                                expected_position_gradient = position_embedding.to_doubles();
  for (int64_t t = 0; t < op.token_count; ++t) {
    for (int64_t i = 0; i < op.width; ++i) {
      const double factor = get_dropout_factor(op.dropout, op.dropout.get_token_stream(t), i);
      const int64_t token = ids[t] * op.width + i, position_index = positions[t] * op.width + i;
      expected_out[t * op.width + i] =
          factor * (tokens.floats()[token] + position_embedding.floats()[position_index]);
      expected_token_gradient[token] += factor * d_out.floats()[t * op.width + i];
      expected_position_gradient[position_index] += factor * d_out.floats()[t * op.width + i];
    }
  }
  get_backend().embedding(op, tokens.floats(), position_embedding.floats(), out.floats());
  get_backend().embedding_backward(op, d_out.floats(), tokens.floats(),
                                   position_embedding.floats());
  EXPECT_TRUE(is_close(out, expected_out));
  EXPECT_TRUE(is_close(tokens, expected_token_gradient));
  EXPECT_TRUE(is_close(position_embedding, expected_position_gradient));
}

TEST_P(ElementwiseTest, Norm) {
  // LayerNorm with every optional array, then RMSNorm with none.
  for (const bool has_optional_arrays : {true, false}) {
    const int64_t tokens = 150, width = 131, size = tokens * width;
    const auto optional = [&](Array& array) {
      return has_optional_arrays ? array.floats() : nullptr;
    };
    Array weight = make_random_array(kFloat, width), bias = make_random_array(kFloat, width);
    Array residual = make_random_array(kFloat, size),
          sublayer_output = make_random_array(type, size);
    Array sublayer_bias = make_random_array(kFloat, width), d_out = make_random_array(type, size);
    Array d_residual = make_random_array(kFloat, size), sum = residual;
    const Norm op{
        type, tokens, width, has_optional_arrays, 1e-3F, weight.floats(), make_dropout(tokens)};

    const Doubles weights = weight.to_doubles(), sublayer_outputs = sublayer_output.to_doubles(),
                  d_outs = d_out.to_doubles();
    Doubles sums = residual.to_doubles(), expected_out(size), d_sums(size),
            d_sublayer_outputs(size);
    Doubles d_weights(width, 1), d_biases(width, 1), d_sublayer_biases(width, 1);
    for (int64_t t = 0, row = 0; t < tokens; ++t, row += width) {
      const auto factor = [&](int64_t i) {
        return get_dropout_factor(op.dropout, op.dropout.get_token_stream(t), i);
      };
      double mean = 0, variance = op.eps, d_mean = 0, d_variance = 0;
      for (int64_t i = 0; has_optional_arrays && i < width; ++i) {
        sums[row + i] += factor(i) * (sublayer_outputs[row + i] + sublayer_bias.floats()[i]);
        mean += sums[row + i] / width;
        d_mean += d_outs[row + i] * weights[i] / width;
      }
      for (int64_t i = 0; i < width; ++i) {
        variance += std::pow(sums[row + i] - mean, 2) / width;
        d_variance += d_outs[row + i] * weights[i] * (sums[row + i] - mean) / width;
      }
      for (int64_t i = 0, at = row; i < width; ++i, ++at) {
        const double centered = sums[at] - mean, rstd = 1 / std::sqrt(variance);
        expected_out[at] =
            centered * rstd * weights[i] + (has_optional_arrays ? bias.floats()[i] : 0);
        d_sums[at] = (d_outs[at] * weights[i] - d_mean - centered * d_variance / variance) * rstd +
                     (has_optional_arrays ? d_residual.floats()[at] : 0);
        d_sublayer_outputs[at] = d_sums[at] * factor(i);
        d_weights[i] += d_outs[at] * centered * rstd;
        d_biases[i] += d_outs[at];
        d_sublayer_biases[i] += d_sublayer_outputs[at];
      }
    }

    Array out(type, size), d_sublayer_output(type, size), mean(kFloat, tokens),
        rstd(kFloat, tokens);
    Array d_weight(kFloat, width, 1), d_bias = d_weight, d_sublayer_bias = d_weight;
    get_backend().norm(
        op, {residual.floats(), optional(sublayer_output), optional(sublayer_bias), optional(bias),
             optional(sum), out.data(), mean.floats(), rstd.floats()});
    get_backend().norm_backward(
        op, {d_out.data(), optional(d_residual), sum.floats(), mean.floats(), rstd.floats(),
             d_residual.floats(), optional(d_sublayer_output), d_weight.floats(), optional(d_bias),
             optional(d_sublayer_bias)});
    EXPECT_TRUE(is_close(sum, sums));
    EXPECT_TRUE(is_close(out, expected_out));
    EXPECT_TRUE(is_close(d_residual, d_sums));
    EXPECT_TRUE(is_close(d_weight, d_weights));
    if (!has_optional_arrays) continue;
    EXPECT_TRUE(is_close(d_sublayer_output, d_sublayer_outputs));
    EXPECT_TRUE(is_close(d_bias, d_biases));
    EXPECT_TRUE(is_close(d_sublayer_bias, d_sublayer_biases));
  }
}

double activate(ActivationKind kind, double x) {
  if (kind == ActivationKind::kRelu) return std::max(x, 0.0);
  if (kind == ActivationKind::kSilu) return x / (1 + std::exp(-x));
  if (kind == ActivationKind::kGelu) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

TEST_P(ElementwiseTest, Activations) {
  using enum ActivationKind;
  const double tolerance = type == kFloat ? 3e-7 : 5e-5;
  for (const ActivationKind kind : {kGeluTanh, kGelu, kRelu, kSilu}) {
    for (const double bound : {2, 8, 1000}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(kind) << " up to " << bound);
      const int64_t tokens = 9, width = 203, size = tokens * width;
      Array x = make_random_array(type, size, bound), bias = make_random_array(kFloat, width);
      Array out(type, size), gradient = make_random_array(type, size), d_bias(kFloat, width, 1);
      Doubles expected_out = x.to_doubles(), gradients = gradient.to_doubles(), d_biases(width, 1);
      for (int64_t i = 0; i < size; ++i) {
        const double at = expected_out[i] + bias.floats()[i % width];
        expected_out[i] = activate(kind, at);
        gradients[i] *= (activate(kind, at + 1e-6) - activate(kind, at - 1e-6)) / 2e-6;
        d_biases[i % width] += gradients[i];
      }
      const Activation op{type, tokens, width, kind, x.data(), bias.floats()};
      get_backend().activation(op, out.data());
      get_backend().activation_backward(op, gradient.data(), gradient.data(), d_bias.floats());
      EXPECT_TRUE(is_close(out, expected_out, tolerance));
      EXPECT_TRUE(is_close(gradient, gradients, 3 * tolerance));
      EXPECT_TRUE(is_close(d_bias, d_biases, 3 * tolerance));

      x.set(0, NAN);
      get_backend().activation(op, out.data());
      EXPECT_TRUE(std::isnan(out.to_doubles()[0]));
    }
  }
}

TEST_P(ElementwiseTest, CrossEntropy) {
  for (const auto& [class_count, bound] : {std::pair(1, 1), {45, 200}, {5003, 8}}) {
    const int64_t row_count = 5, stride = class_count + 3;
    const int32_t targets[] = {0, class_count - 1, class_count / 2, class_count / 3, 0};
    Array logits = make_random_array(type, row_count * stride, bound), loss(kFloat, row_count);
    const Doubles values = logits.to_doubles();
    Doubles losses(row_count), gradients(values.size());
    for (int64_t row = 0, start = 0; row < row_count; ++row, start += stride) {
      double sum = 0;
      for (int64_t i = 0; i < class_count; ++i) sum += std::exp(values[start + i]);
      losses[row] = std::log(sum) - values[start + targets[row]];
      for (int64_t i = 0; i < class_count; ++i) {
        gradients[start + i] = (std::exp(values[start + i]) / sum - (i == targets[row])) * 0.5;
      }
      logits.set(start + class_count, NAN);
    }
    CrossEntropy op{.type = type,
                    .row_count = row_count,
                    .class_count = class_count,
                    .stride = stride,
                    .logits = logits.data(),
                    .targets = targets,
                    .losses = loss.floats(),
                    .compute_gradient = false,
                    .gradient_scale = 0.5};
    const Array before = logits;
    get_backend().cross_entropy(op);
    EXPECT_TRUE(is_close(loss, losses, 2e-7));
    EXPECT_TRUE(logits == before);
    op.compute_gradient = true;
    get_backend().cross_entropy(op);
    EXPECT_TRUE(is_close(logits, gradients, 2e-7));

    logits.set(class_count / 2, NAN);
    logits.set(stride, INFINITY);
    get_backend().cross_entropy(op);
    EXPECT_FALSE(std::isfinite(loss.floats()[0]) || std::isfinite(loss.floats()[1]));
    EXPECT_TRUE(std::isfinite(loss.floats()[2]));
  }
}

TEST_P(ElementwiseTest, CrossEntropySupportsOffsetsAboveInt32Max) {
  // Only the start of each row is ever touched.
  const int64_t row_count = 3, class_count = 100, stride = (1LL << 30) + 64;
  const int64_t bytes = row_count * stride * get_element_size(type);
  void* logits = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (logits == MAP_FAILED) GTEST_SKIP() << "too little memory for the address range";
  std::memcpy(Matrix(type, logits, stride).at(2).data, Array(type, 1, 3).data(),
              get_element_size(type));
  const int32_t targets[] = {0, 0, 0};
  Array loss(kFloat, row_count);
  get_backend().cross_entropy({.type = type,
                               .row_count = row_count,
                               .class_count = class_count,
                               .stride = stride,
                               .logits = logits,
                               .targets = targets,
                               .losses = loss.floats(),
                               .compute_gradient = false,
                               .gradient_scale = 1});
  munmap(logits, bytes);
  EXPECT_TRUE(is_close(loss, {std::log(100), std::log(100), std::log(99 + std::exp(3)) - 3}));
}

TEST_P(ElementwiseTest, SumSquares) {
  const int64_t size = 140'001;
  Array array = make_random_array(kFloat, size, 1e30);
  double expected = 0, sum = 0;
  for (const double value : array.to_doubles()) expected += value * value;
  get_backend().sum_squares(array.floats(), size, &sum);
  EXPECT_NEAR(sum / expected, 1, 1e-12);
  for (const float non_finite : {NAN, -INFINITY}) {
    array.set(size - 1, non_finite);
    get_backend().sum_squares(array.floats(), size, &sum);
    EXPECT_FALSE(std::isfinite(sum));
  }
  const volatile float denormal = 1e-40F;
  EXPECT_GT(denormal * 2, 0) << "the kernel changed the caller's floating-point mode";
}

TEST_P(ElementwiseTest, AdamW) {
  const int64_t size = 1003;
  Array master = make_random_array(kFloat, size), compute(type, size);
  Array first(kFloat, size, 0), second(kFloat, size, 0);
  Doubles weights = master.to_doubles(), expected_first(size), expected_second(size);
  for (int step = 1; step <= 3; ++step) {
    Array gradient = make_random_array(kFloat, size);
    const float correction1 = 1 - std::pow(0.9, step), correction2 = 1 - std::pow(0.99, step);
    for (int64_t i = 0; i < size; ++i) {
      const double value = 0.5 * gradient.floats()[i];
      expected_first[i] = 0.9 * expected_first[i] + 0.1 * value;
      expected_second[i] = 0.99 * expected_second[i] + 0.01 * value * value;
      const double update =
          expected_first[i] / correction1 / (std::sqrt(expected_second[i] / correction2) + 1e-3);
      weights[i] -= 0.1 * (update + 0.2 * weights[i]);
    }
    get_backend().adamw({.type = type,
                         .size = size,
                         .master = master.floats(),
                         .compute = compute.data(),
                         .gradient = gradient.floats(),
                         .first_moment = first.floats(),
                         .second_moment = second.floats(),
                         .gradient_scale = 0.5,
                         .lr = 0.1,
                         .beta1 = 0.9,
                         .beta2 = 0.99,
                         .eps = 1e-3,
                         .weight_decay = 0.2,
                         .one_minus_beta1 = 0.1,
                         .one_minus_beta2 = 0.01,
                         .bias_correction1 = correction1,
                         .bias_correction2 = correction2});
    EXPECT_TRUE(is_close(gradient, Doubles(size), 0));
  }
  EXPECT_TRUE(is_close(master, weights));
  EXPECT_TRUE(is_close(first, expected_first));
  EXPECT_TRUE(is_close(second, expected_second));
  Array rounded(type, size);
  for (int64_t i = 0; i < size; ++i) rounded.set(i, master.floats()[i]);
  EXPECT_TRUE(compute == rounded);
}

}  // namespace
}  // namespace tandem::kernels::cpu
