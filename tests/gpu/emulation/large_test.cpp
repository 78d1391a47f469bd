// Each kernel on arrays of more than 2^31 elements. Only the last blocks run, and only the pages
// that they touch take memory. An index that wraps leaves the last row unwritten, or crashes.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include "gpu/emulation/emulation.h"
#include "tandem/kernels/cuda/cuda.h"
#include "tandem/ops/pointers.h"

namespace tandem::ops {
namespace {

class PastTwoToThe31 : public ::testing::Test {
 protected:
  // Past 2^32 too, where an unsigned index wraps.
  static constexpr int64_t kWidth = 256, kRows = (int64_t{1} << 24) + 128, kSize = kRows * kWidth;
  static constexpr kernels::Type kType = kernels::Type::kFloat32;

  void SetUp() override {
    emulation::get_settings().last_block_count = 1;
    emulation::get_settings().properties.multiprocessor_count = 1 << 20;
  }
  void TearDown() override { emulation::get_settings() = saved_settings_; }

  // A matrix of zeros, except for the last row, which is filled with `last_row`.
  static Tensor map_matrix(const c10::Scalar& last_row = 0, int64_t width = kWidth,
                           c10::ScalarType type = at::kFloat) {
    const size_t bytes = kRows * width * c10::elementSize(type);
    void* const memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(memory != MAP_FAILED, "cannot map ", bytes, " bytes");
    Tensor matrix = at::from_blob(
        memory, {kRows, width}, [bytes](void* pages) { ::munmap(pages, bytes); }, at::dtype(type));
    matrix[-1].fill_(last_row);
    return matrix;
  }
  static float get_last(const Tensor& x) { return x[-1][-1].item<float>(); }

  kernels::Backend& backend_ = kernels::cuda::get_backend();

 private:
  emulation::Settings saved_settings_ = emulation::get_settings();
};

TEST_F(PastTwoToThe31, Activation) {
  const Tensor x = map_matrix(3), out = map_matrix(), d_x = map_matrix();
  const kernels::Activation op{kType, kRows, kWidth, kernels::ActivationKind::kRelu,
                               get_pointer(x)};
  backend_.activation(op, get_pointer(out));
  backend_.activation_backward(op, get_pointer(out), get_pointer(d_x), nullptr);
  EXPECT_EQ(get_last(out), 3);
  EXPECT_EQ(get_last(d_x), 3);
}

TEST_F(PastTwoToThe31, Norm) {
  const Tensor x = map_matrix(3), out = map_matrix(), d_sum = map_matrix(5), d_x = map_matrix();
  const Tensor weight = at::ones({kWidth}), mean = map_matrix(0, 1), rstd = map_matrix(0, 1);
  const kernels::Norm op{
      kType, kRows, kWidth, /*subtract_mean=*/false, /*eps=*/1e-9F, get_float_pointer(weight)};
  backend_.norm(op, {.residual = get_float_pointer(x),
                     .out = get_pointer(out),
                     .mean = get_float_pointer(mean),
                     .rstd = get_float_pointer(rstd)});
  backend_.norm_backward(
      op, {get_pointer(out), get_float_pointer(d_sum), get_float_pointer(x),
           get_float_pointer(mean), get_float_pointer(rstd), get_float_pointer(d_x)});
  EXPECT_FLOAT_EQ(get_last(out), 1);
  EXPECT_NEAR(get_last(d_x), 5, 1e-5);
}

TEST_F(PastTwoToThe31, ApplyRope) {
  const Tensor x = map_matrix(3), cos_sin = map_matrix(2, 2 * kWidth), out = map_matrix();
  backend_.apply_rope({.type = kType,
                       .token_count = kRows,
                       .width = kWidth,
                       .rotated_head_count = 1,
                       .head_size = kWidth,
                       .rotary_dim = kWidth,
                       .is_neox_style = true,
                       .cos_sin = get_float_pointer(cos_sin)},
                      get_pointer(x), get_pointer(out));
  EXPECT_EQ(get_last(out), 12);
}

TEST_F(PastTwoToThe31, Embedding) {
  const Tensor embedding = map_matrix(3), ids = map_matrix(kRows - 1, 1, at::kInt),
               out = map_matrix();
  const kernels::Embedding op{kType, kRows, kWidth, ids.data_ptr<int32_t>(),
                              ids.data_ptr<int32_t>()};
  backend_.embedding(op, get_pointer(embedding), nullptr, get_float_pointer(out));
  backend_.embedding_backward(op, get_float_pointer(out), get_float_pointer(embedding), nullptr);
  EXPECT_EQ(get_last(embedding), 6);
}

TEST_F(PastTwoToThe31, CrossEntropy) {
  const Tensor logits = map_matrix(3), targets = map_matrix(0, 1, at::kInt),
               losses = map_matrix(0, 1);
  backend_.cross_entropy({kType, kRows, kWidth, kWidth, get_pointer(logits),
                          targets.data_ptr<int32_t>(), get_float_pointer(losses),
                          /*compute_gradient=*/true, /*gradient_scale=*/1});
  EXPECT_FLOAT_EQ(get_last(losses), std::log(kWidth));
  EXPECT_FLOAT_EQ(get_last(logits), 1.0F / kWidth);
}

TEST_F(PastTwoToThe31, Optimizers) {
  const Tensor master = map_matrix(3), gradient = map_matrix(2), first = map_matrix(),
               second = map_matrix();
  const kernels::Weights weights{
      kType, kRows, kWidth, get_float_pointer(master), nullptr, get_float_pointer(gradient)};
  kernels::SquaredNorms sums;
  backend_.sum_squares(get_float_pointer(gradient), kSize, &sums.update);
  EXPECT_EQ(sums.update, 4 * kWidth);
  backend_.compute_adam_update(weights, {get_pointer(first)}, {get_pointer(second)},
                               {.gradient_scale = 1,
                                .beta1 = 0,
                                .beta2 = 0,
                                .eps = 1e-9,
                                .bias_correction2 = 1,
                                .weight_decay = 0},
                               &sums);
  backend_.apply_update(weights, {1}, {1});
  EXPECT_FLOAT_EQ(get_last(master), 2);
  backend_.adamw({.type = kType,
                  .size = kSize,
                  .master = get_float_pointer(master),
                  .gradient = get_float_pointer(gradient),
                  .first_moment = get_float_pointer(first),
                  .second_moment = get_float_pointer(second),
                  .lr = 1,
                  .beta2 = 1,
                  .eps = 1e-9F,
                  .bias_correction1 = 1,
                  .bias_correction2 = 1});
  EXPECT_FLOAT_EQ(get_last(master), 1);
}

TEST_F(PastTwoToThe31, Attention) {
  // The last sequence is the last token, which attends to itself. A head takes 4 blocks.
  emulation::get_settings().last_block_count = 4;
  const Tensor x = map_matrix(3), out = map_matrix(), saved = map_matrix(0, 1), d_v = map_matrix();
  const std::array<int32_t, 2> offsets{kRows - 1, kRows};
  const int32_t length = 1;
  const kernels::Heads heads{get_pointer(x), kWidth}, unused{get_pointer(out), kWidth};
  const kernels::Attention op{.type = kType,
                              .head_count = 1,
                              .head_size = kWidth,
                              .scale = 1e-3F,
                              .q = heads,
                              .k = heads,
                              .v = heads,
                              .out = {get_pointer(out), kWidth},
                              .saved_statistics = get_float_pointer(saved),
                              .sequences = {.query_offsets = offsets.data(),
                                            .key_offsets = offsets.data(),
                                            .key_lengths = &length,
                                            .slot_count = 1,
                                            .max_query_length = 1,
                                            .max_key_length = 1,
                                            .query_count = kRows,
                                            .key_count = kRows}};
  backend_.attention(op);
  EXPECT_FLOAT_EQ(get_last(out), 3);
  backend_.attention_backward(op, heads, unused, unused, {get_pointer(d_v), kWidth});
  EXPECT_FLOAT_EQ(get_last(d_v), 3);
}

}  // namespace
}  // namespace tandem::ops
