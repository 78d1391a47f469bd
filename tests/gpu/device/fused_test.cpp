// Compares each op's fused kernel with its reference implementation: outputs, input gradients and
// parameter gradients.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <array>
#include <format>
#include <set>

#include "support/device_configs.h"
#include "tandem/ops/autograd.h"
#include "tandem/ops/check/kernel_report.h"
#include "tandem/ops/pointers.h"
#include "tandem/ops/reference.h"

namespace tandem::ops {
namespace {

using tandem::testing::compute_relative_error;

class Fused : public tandem::testing::DeviceConfigTest {
 protected:
  // Declares normally distributed parameters, replacing any earlier ones.
  std::vector<Parameter*> declare_parameters(const std::vector<std::vector<int64_t>>& shapes,
                                             double init_std = 1) {
    parameters_ = std::make_unique<Parameters>();
    std::vector<Parameter*> all;
    all.reserve(shapes.size());
    for (const auto& shape : shapes) {
      all.push_back(&parameters_->declare(
          std::to_string(all.size()), {.shape = shape, .init_std = init_std, .row_multiple = 128}));
    }
    parameters_->allocate(GetParam(), /*gradients=*/true);
    parameters_->initialize(RandomKey(1));
    return all;
  }

  VarlenLayout make_layout(const std::vector<int64_t>& lengths,
                           std::vector<int64_t> prefix_lengths = {}) const {
    prefix_lengths.resize(lengths.size());
    std::vector<kernels::Segment> segments;
    std::vector<int32_t> keys;
    for (const int64_t length : lengths) {
      segments.push_back(
          {std::ssize(keys), length, std::ssize(keys), length, prefix_lengths[segments.size()]});
      for (int64_t i = 0; i < length; ++i) keys.push_back(RandomKey(2).bits(keys.size()));
    }
    return {segments, keys, device()};
  }

  Tensor make_random_ids(int64_t count, int64_t bound) const {
    std::vector<int32_t> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = RandomKey(3).uniform_int(i, bound);
    values.back() = bound - 1;
    return upload(values, device());
  }

  void expect_matches_reference(const Tensors& inputs, const TensorFunction& fused,
                                const TensorFunction& reference_function) {
    Tensors gradients, results[2];
    for (const int implementation : {0, 1}) {
      // Ops must add to the gradient buffer, not overwrite it.
      constexpr double kInitialGradient = 0x1p-6;
      parameters_->gradient().fill_(kInitialGradient);
      Tensors leaves;
      for (const Tensor& input : inputs) leaves.push_back(input.detach().requires_grad_());
      const Tensors outputs = (implementation == 0 ? fused : reference_function)(leaves);
      for (size_t i = gradients.size(); i < outputs.size(); ++i) {
        gradients.push_back(outputs[i].dim() == 0
                                ? get_unit_gradient(outputs[i])
                                : make_random_normal(outputs[i].sizes(), outputs[i].scalar_type()));
      }
      backward(outputs, gradients);
      results[implementation] = outputs;
      for (const Tensor& leaf : leaves) results[implementation].push_back(leaf.grad());
      const Tensor added = parameters_->gradient().sub(kInitialGradient);
      for (const Parameter& parameter : *parameters_) {
        results[implementation].push_back(parameter.view(added).clone());
        parameter.view(added).zero_();
      }
      EXPECT_EQ(added.count_nonzero().item<int64_t>(), 0) << "padding got a gradient";
    }
    for (size_t i = 0; i < results[0].size(); ++i) {
      EXPECT_EQ(results[0][i].scalar_type(), results[1][i].scalar_type());
      EXPECT_LT(compute_relative_error(results[0][i], results[1][i]), get_tolerance())
          << "result " << i;
    }
  }

  bool is_emulated() const { return device().is_cpu() && runtime::is_gpu(device()); }

  // Otherwise a test would compare the reference with itself.
  void TearDown() override { EXPECT_EQ(get_fallback_count(), fallback_count_); }

  // The libraries' attention kernels generate their own dropout masks.
  bool has_reference_masks(int64_t head_size) const {
    return !runtime::is_gpu(device()) || type() == at::kFloat || head_size % 2 == 1;
  }

 private:
  std::unique_ptr<Parameters> parameters_;
  int64_t fallback_count_ = get_fallback_count();
};

TEST_P(Fused, Embed) {
  for (const int64_t width : {1, 37, 768}) {
    for (const double rate : {0.0, 0.3}) {
      SCOPED_TRACE(std::format("width {}, dropout {}", width, rate));
      const auto p = declare_parameters({{11, width}, {40, width}});
      const VarlenLayout layout = make_layout({40, 1, 26});
      const Tensor tokens = make_random_ids(67, 11);
      const Dropout dropout(rate, "site");
      Parameter* positions = width == 1 ? nullptr : p[1];
      expect_matches_reference(
          {}, [&](auto&) { return Tensors{embed(tokens, *p[0], positions, dropout, layout)}; },
          [&](auto&) {
            return Tensors{reference::embed(tokens, *p[0], positions, dropout, layout)};
          });
    }
  }
}

TEST_P(Fused, Linear) {
  const int64_t shapes[][3] = {
      {1, 1, 1}, {1, 96, 131}, {7, 33, 5}, {130, 64, 192}, {301, 127, 259}};
  for (const auto& [tokens, in, out] : shapes) {
    for (const bool biased : {false, true}) {
      SCOPED_TRACE(std::format("{} x {} x {}, bias {}", tokens, in, out, biased));
      const auto p = declare_parameters({{out, in}, {out}});
      Parameter* bias = biased ? p[1] : nullptr;
      expect_matches_reference(
          {make_random_normal({tokens, in}, type())},
          [&](auto& x) { return Tensors{linear(x[0], *p[0], bias)}; },
          [&](auto& x) { return Tensors{reference::linear(x[0], *p[0], bias)}; });
    }
  }
}

TEST_P(Fused, LinearWithUnalignedInput) {
  const auto p = declare_parameters({{192, 64}});
  for (const int64_t start : {1, 2, 4, 8}) {
    expect_matches_reference(
        {make_random_normal({start + 130L * 64}, type()).slice(0, start).view({130, 64})},
        [&](auto& x) { return Tensors{linear(x[0], *p[0], nullptr)}; },
        [&](auto& x) { return Tensors{reference::linear(x[0].clone(), *p[0], nullptr)}; });
  }
}

TEST_P(Fused, Activate) {
  using enum ActivationKind;
  for (const auto kind : {kGeluTanh, kGelu, kRelu, kSilu, kTanh, kIdentity}) {
    for (const auto& [tokens, width] :
         {std::pair{1, 3}, {35, 277}, {is_emulated() ? 301 : 2001, 264}}) {
      for (const bool gated : {false, true}) {
        SCOPED_TRACE(std::format("kind {}, {} x {}, gated {}", static_cast<int>(kind), tokens,
                                 width, gated));
        const int64_t columns = gated ? 2 * width : width;
        const auto p = declare_parameters({{columns}});
        Parameter* bias = tokens == 1 ? nullptr : p[0];
        const VarlenLayout layout = make_layout({tokens});
        const ActivationSpec spec{kind, gated, {gated == (tokens == 35) ? 0.2 : 0, "site"}};
        expect_matches_reference(
            {make_random_normal({tokens, columns}, type()).mul(tokens == 35 ? 20 : 1)},
            [&](auto& x) { return Tensors{activate(x[0], bias, spec, layout)}; },
            [&](auto& x) { return Tensors{reference::activate(x[0], bias, spec, layout)}; });
      }
    }
  }
}

TEST_P(Fused, PostNormAndL2Norm) {
  for (const auto& [tokens, width] : {std::pair{3, 5}, {700, 36}, {19, 771}}) {
    for (const int variant : {0, 1, 2}) {
      SCOPED_TRACE(std::format("{} x {}, variant {}", tokens, width, variant));
      const int64_t weight_count = variant == 2 ? 1 : width;
      const auto p = declare_parameters({{weight_count}, {weight_count}, {width}});
      const VarlenLayout layout = make_layout({tokens});
      const bool is_post_norm = variant == 0;
      const NormSpec norm{
          p[0],        p[1], 0.1, /*subtract_mean=*/is_post_norm, /*use_l2_norm=*/!is_post_norm,
          is_post_norm};
      const auto run = [&](auto op) {
        return [&, op](const Tensors& x) {
          const NormResult result = op(x[0], {x[1], p[2], {0.25, "site"}}, norm, layout);
          return Tensors{result.sum, result.out};
        };
      };
      expect_matches_reference({make_random_normal({tokens, width}, at::kFloat),
                                make_random_normal({tokens, width}, type())},
                               run(add_norm), run(reference::add_norm));
    }
  }
}

TEST_P(Fused, ApplyRope) {
  for (const auto& [head_size, rotary_dim] : {std::pair{2, 2}, {7, 6}, {64, 32}, {90, 90}}) {
    for (const bool is_neox_style : {false, true}) {
      SCOPED_TRACE(std::format("{} of {}, NeoX style {}", rotary_dim, head_size, is_neox_style));
      declare_parameters({{1}});
      const Rope rope(make_layout({40, 1, 26}), rotary_dim, is_neox_style, 10000);
      expect_matches_reference(
          {make_random_normal({67, 9L * head_size}, type())},
          [&](auto& x) { return Tensors{apply_rope(x[0], 3, rope)}; },
          [&](auto& x) { return Tensors{reference::apply_rope(x[0], 3, rope)}; });
    }
  }
}

TEST_P(Fused, ApplyRopeWithHeadNorm) {
  declare_parameters({{1}});
  for (const int64_t head_size : {2, 22, 48, 128, 256}) {
    for (const int64_t parts : {1, 2}) {
      SCOPED_TRACE(std::format("head {}, parts {}", head_size, parts));
      const Tensors inputs{make_random_normal({67, 3 * parts * head_size}, type()),
                           make_random_normal({head_size}, at::kFloat)};
      ASSERT_EQ(can_fuse_head_norm(inputs[0], head_size), runtime::is_gpu(device()));
      if (!runtime::is_gpu(device())) continue;
      const Rope rope(make_layout({40, 1, 26}), head_size, /*is_neox_style=*/true, 10000);
      expect_matches_reference(
          inputs, [&](auto& x) { return Tensors{apply_rope(x[0], 3, rope, parts, {x[1], 0.1})}; },
          [&](auto& x) {
            return Tensors{reference::apply_rope(x[0], 3, rope, parts, {x[1], 0.1})};
          });
    }
  }
}

TEST_P(Fused, ProjectionsWithAdapters) {
  constexpr int64_t kIn = 40, kOut = 24;
  const auto p = declare_parameters(
      {{kOut, kIn}, {kOut}, {kOut, kIn}, {4, kIn}, {kOut, 4}, {3, kIn}, {kOut, 3}}, 0.3);
  p[0]->adapters = {{p[3], p[4], 2}};
  p[2]->adapters = {{p[5], p[6], 0.5}};
  expect_matches_reference(
      {make_random_normal({37, kIn}, type())},
      [&](auto& x) { return project(x[0], {{p[0], p[1]}, {p[2], nullptr}}); },
      [&](auto& x) {
        const auto apply_with_adapter = [&](Parameter& weight, Parameter* bias) {
          const auto [down, up, scale] = weight.adapters[0];
          return reference::linear(x[0], weight, bias)
              .add(reference::linear(reference::linear(x[0], *down, nullptr), *up, nullptr), scale);
        };
        return Tensors{apply_with_adapter(*p[0], p[1]), apply_with_adapter(*p[2], nullptr)};
      });
}

TEST_P(Fused, ActivateWithUnalignedInput) {
  const auto p = declare_parameters({{64}});
  const VarlenLayout layout = make_layout({9});
  const ActivationSpec spec{ActivationKind::kSilu};
  expect_matches_reference(
      {make_random_normal({1 + 9L * 64}, type()).slice(0, 1).view({9, 64})},
      [&](auto& x) { return Tensors{activate(x[0], p[0], spec, layout)}; },
      [&](auto& x) { return Tensors{reference::activate(x[0], p[0], spec, layout)}; });
}

TEST_P(Fused, EveryImplementationPassesTheKernelCheck) {
  std::set<std::string> implementations;
  check_kernels(GetParam(), /*timed_token_count=*/0, [&](const KernelReport& report) {
    const KernelErrors& errors = report.errors;
    implementations.insert(report.implementation);
    EXPECT_TRUE(errors.passed()) << report.implementation << ": " << report.signature << ": "
                                 << errors.forward << ", " << errors.backward << " "
                                 << errors.failure;
  });
  EXPECT_TRUE(implementations.contains(runtime::is_gpu(device()) ? "efficient" : "cpu"));
}

TEST_P(Fused, RopeIsAccurateAtLargePositions) {
  constexpr int64_t kSize = 64, kPosition = 8191;
  const VarlenLayout layout({{0, 1, 0, kPosition + 1}}, {}, device());
  const Tensor x = make_random_normal({1, 3 * kSize}, type()).zero_();
  x.slice(1, 0, kSize, 2).fill_(1);
  const Tensor rotated = apply_rope(x, 1, {layout, kSize, /*is_neox_style=*/false, 10000})[0].cpu();
  const double rounding = type() == at::kFloat ? 0x1p-24 : 0x1p-9;
  for (int64_t i = 0; i < kSize; i += 2) {
    const double angle = kPosition * std::pow(10000, -1.0 * i / kSize);
    EXPECT_NEAR(rotated[i].item<double>(), std::cos(angle), rounding);
    EXPECT_NEAR(rotated[i + 1].item<double>(), std::sin(angle), rounding);
  }
}

TEST_P(Fused, AddNorm) {
  for (const auto& [tokens, width] : {std::pair{3, 5},
                                      {is_emulated() ? 301 : 3001, 36},
                                      {19, 771},
                                      {5, 5120},
                                      {2, 8200},
                                      {2, 20481}}) {
    for (const int variant : {0, 1, 2, 3}) {
      SCOPED_TRACE(std::format("{} x {}, variant {}", tokens, width, variant));
      const auto p = declare_parameters({{width}, {width}, {width}});
      const VarlenLayout layout = make_layout({tokens});
      const bool is_rms_norm = variant == 3;
      const NormSpec norm{p[0], is_rms_norm ? nullptr : p[1], 1e-5, /*subtract_mean=*/!is_rms_norm};
      const auto run = [&](auto op) {
        return [&, op](const Tensors& x) {
          SublayerOutput sublayer_output;
          if (x.size() > 1)
            sublayer_output = {
                x[1], is_rms_norm ? nullptr : p[2], {variant == 2 ? 0.25 : 0, "site"}};
          const NormResult result = op(x[0], sublayer_output, norm, layout);
          return variant == 1 ? Tensors{result.out} : Tensors{result.sum, result.out};
        };
      };
      Tensors inputs = {make_random_normal({tokens, width}, at::kFloat).add(3)};
      if (variant > 0) inputs.push_back(make_random_normal({tokens, width}, type()));
      expect_matches_reference(inputs, run(add_norm), run(reference::add_norm));
    }
  }
}

TEST_P(Fused, SelfAttention) {
  std::vector<int64_t> random_lengths(device().is_cuda() ? 40 : 6);
  for (size_t i = 0; i < random_lengths.size(); ++i)
    random_lengths[i] = 1 + RandomKey(4).uniform_int(i, i % 9 == 8 ? 1500 : 200);
  const std::vector<int64_t> batches[] = {
      {2}, {5, 1, 70, 129, 64}, {128, 128}, {333}, random_lengths};
  for (const auto& lengths : batches) {
    for (const int64_t head_size : {7, 24, 64, 200}) {
      for (const int variant : {0, 1, 2}) {
        if (variant == 2 && !has_reference_masks(head_size)) continue;
        SCOPED_TRACE(
            std::format("from length {}, head {}, variant {}", lengths[0], head_size, variant));
        declare_parameters({{1}});
        const VarlenLayout layout = make_layout(lengths);
        const AttentionSpec spec{.head_count = 3,
                                 .scale = 0.9 / std::sqrt(head_size),
                                 .causal = variant != 1,
                                 .dropout = {variant == 2 ? 0.2 : 0, "site"}};
        expect_matches_reference(
            {make_random_normal({layout.get_token_count(), 9 * head_size}, type())},
            [&](auto& x) { return Tensors{self_attention(x[0], spec, layout)}; },
            [&](auto& x) {
              return Tensors{reference::attention(runtime::split_heads(x[0], 3), spec, layout)};
            });
      }
    }
  }
}

TEST_P(Fused, GroupedAttention) {
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{5, 1, 200}, {128, 128}}) {
    for (const int64_t head_size : {64, 128}) {
      SCOPED_TRACE(std::format("from length {}, head {}", lengths[0], head_size));
      declare_parameters({{1}});
      const VarlenLayout layout = make_layout(lengths);
      const AttentionSpec spec{.head_count = 6, .scale = 0.1};
      const Tensors inputs{make_random_normal({layout.get_token_count(), 6 * head_size}, type()),
                           make_random_normal({layout.get_token_count(), 4 * head_size}, type())};
      const auto run_reference = [&](const Tensors& x) {
        return Tensors{reference::attention(
            runtime::repeat_kv_heads(runtime::split_heads(x[0], x[1], 6)), spec, layout)};
      };
      expect_matches_reference(
          inputs, [&](auto& x) { return Tensors{grouped_attention(x[0], x[1], spec, layout)}; },
          run_reference);

      // The last token again, with the others in a cache.
      const at::NoGradGuard no_gradients;
      const kernels::Segment& s = layout.segments.back();
      const VarlenLayout last({{0, 1, s.key_begin, s.key_length}}, {}, device());
      const Tensor out = grouped_attention(inputs[0].slice(0, -1), inputs[1].slice(0, -1), spec,
                                           last, inputs[1].clone());
      EXPECT_LT(compute_relative_error(out, run_reference(inputs)[0].slice(0, -1)),
                get_tolerance());
    }
  }
}

TEST_P(Fused, AttentionWithARelativeBias) {
  for (const std::vector<int64_t>& lengths :
       {std::vector<int64_t>{3}, {5, 1, 70, 70, 300}, {900}}) {
    for (const bool causal : {false, true}) {
      SCOPED_TRACE(std::format("from length {}, causal {}", lengths[0], causal));
      const int64_t heads = lengths[0] == 900 ? 1 : 3;  // one head is split across threads
      const auto p = declare_parameters({{11, heads}});
      const VarlenLayout layout = make_layout(lengths);
      const double rate = !causal && has_reference_masks(24) ? 0.2 : 0;
      const AttentionSpec spec{.head_count = heads,
                               .scale = 0.3,
                               .causal = causal,
                               .dropout = {rate, "site"},
                               .bias = {p[0], make_random_ids(2 * layout.max_key_length - 1, 11)}};
      expect_matches_reference(
          {make_random_normal({layout.get_token_count(), 3 * heads * 24}, type())},
          [&](auto& x) { return Tensors{self_attention(x[0], spec, layout)}; },
          [&](auto& x) {
            return Tensors{reference::attention(runtime::split_heads(x[0], heads), spec, layout)};
          });
    }
  }
}

TEST_P(Fused, AttentionWithLocalMask2d) {
  for (const int64_t grid_size : {1, 5, 23}) {
    for (const kernels::LocalMask2d local_mask : {kernels::LocalMask2d{grid_size, 0, grid_size, 0},
                                                  {grid_size, grid_size, 0, 0},
                                                  {grid_size, 2, 2, 2},
                                                  {grid_size, 4, 1, 0}}) {
      SCOPED_TRACE(std::format("grid size {}, up {}", grid_size, local_mask.up));
      declare_parameters({{1}});
      // The largest case has one head, which is split across threads.
      const int64_t heads = grid_size == 23 ? 1 : 3, cell_count = grid_size * grid_size;
      // cuDNN supports only equal prefixes.
      const int64_t prefix_length = local_mask.up % 4 == 0 ? 1 : 140;
      const VarlenLayout layout =
          make_layout({140 + cell_count, prefix_length + cell_count / 9}, {140, prefix_length});
      const AttentionSpec spec{.head_count = heads, .scale = 0.3, .local_mask = local_mask};
      expect_matches_reference(
          {make_random_normal({layout.get_token_count(), 3 * heads * 24}, type())},
          [&](auto& x) { return Tensors{self_attention(x[0], spec, layout)}; },
          [&](auto& x) {
            return Tensors{reference::attention(runtime::split_heads(x[0], heads), spec, layout)};
          });
    }
  }
}

TEST_P(Fused, CrossAttention) {
  std::vector<int32_t> keys(320);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = RandomKey(2).bits(i);
  const VarlenLayout layout({{0, 1, 0, 600}, {1, 300, 600, 2}, {301, 19, 602, 77}}, keys, device());
  for (const auto& [head_size, rate] : {std::pair{64L, 0.0}, {21, 0.0}, {21, 0.2}}) {
    declare_parameters({{1}});
    const AttentionSpec spec{
        .head_count = 3, .scale = 0.2, .causal = false, .dropout = {rate, "site"}};
    expect_matches_reference(
        {make_random_normal({320, 3 * head_size}, type()),
         make_random_normal({679, 6 * head_size}, type())},
        [&](auto& x) { return Tensors{cross_attention(x[0], x[1], spec, layout)}; },
        [&](auto& x) {
          return Tensors{reference::attention(runtime::split_heads(x[0], x[1], 3), spec, layout)};
        });
  }
}

// With one-hot values the output is the weight matrix after dropout, so the masks of any kernel can
// be recovered, and the gradients checked against the same masks.
TEST_P(Fused, AttentionDropoutIsRepeatableAndItsGradientUsesTheSameMasks) {
  constexpr int64_t kHeads = 2, kSize = 128;
  constexpr double kRate = 0.25, kScale = 0.03;
  const std::vector<int64_t> batches[] = {{128, 128}, {37, 128, 5, 90}, {33, 33, 120}};
  for (const auto& lengths : batches) {
    SCOPED_TRACE(lengths[0]);
    const VarlenLayout layout = make_layout(lengths);
    AttentionSpec spec{kHeads, kScale, /*causal=*/true, {kRate, "site"}};
    // A local mask that excludes nothing selects the code path for a bias.
    if (lengths[0] == 33) spec.local_mask = {kSize, kSize, kSize, kSize};
    const Tensor qkv = make_random_normal({layout.get_token_count(), 3 * kHeads * kSize}, type());
    const Tensor one_hot = layout.positions.view({-1, 1, 1}).eq(at::arange(kSize, device()));
    runtime::split_heads(qkv, kHeads).v.copy_(one_hot);
    const Tensor keep_mask =
        self_attention(qkv.detach().requires_grad_(), spec, layout).view({-1, kHeads, kSize}).ne(0);
    const auto visible = layout.positions.add(1).sum().item<double>() * kHeads;
    EXPECT_NEAR(keep_mask.sum().item<double>() / visible, 1 - kRate, 0.02);

    const auto attend_with_masks = [&](const Tensors& x) {
      const runtime::Heads heads = runtime::split_heads(x[0].to(at::kFloat), kHeads);
      Tensors parts;
      for (const kernels::Segment& s : layout.segments) {
        const auto part = [&](const Tensor& y) {
          return y.narrow(0, s.key_begin, s.key_length).transpose(0, 1);
        };
        const Tensor scores = part(heads.q).matmul(part(heads.k).mT()).mul(kScale);
        const Tensor future = scores.new_ones(scores.sizes(), at::kBool).triu(1);
        const Tensor weights = scores.masked_fill(future, -1e30).softmax(-1);
        const Tensor dropped =
            weights.mul(part(keep_mask).slice(2, 0, s.key_length)).div(1 - kRate);
        parts.push_back(dropped.matmul(part(heads.v)).transpose(0, 1));
      }
      return Tensors{at::cat(parts).flatten(1).to(type())};
    };
    declare_parameters({{1}});
    expect_matches_reference(
        {make_random_normal(qkv.sizes(), type())},
        [&](auto& x) { return Tensors{self_attention(x[0], spec, layout)}; }, attend_with_masks);
  }
}

TEST_P(Fused, AttentionWithKvCacheMatchesFullSequenceAttention) {
  const at::NoGradGuard no_gradients;
  constexpr int64_t kSlotCount = 100;
  for (const int64_t head_size : {5, 64}) {
    const AttentionSpec spec{.head_count = 2, .scale = 0.2};
    const Tensor first = make_random_normal({70, 6 * head_size}, type()),
                 second = make_random_normal({9, 6 * head_size}, type());
    const Tensor full_result = self_attention(at::cat({first, second}), spec, make_layout({70, 9}));
    const Tensor cache = first.new_zeros({2 * kSlotCount, 4 * head_size});
    int64_t a = 0, b = 0;
    for (const auto& [a_count, b_count] : {std::pair{66, 3}, {1, 1}, {2, 4}, {1, 1}}) {
      const VarlenLayout layout(
          {{0, a_count, 0, a + a_count}, {a_count, b_count, kSlotCount, b + b_count}}, {},
          device());
      const Tensor qkv = at::cat({first.narrow(0, a, a_count), second.narrow(0, b, b_count)});
      const Tensor expected =
          at::cat({full_result.narrow(0, a, a_count), full_result.narrow(0, 70 + b, b_count)});
      EXPECT_LT(compute_relative_error(self_attention(qkv, spec, layout, cache), expected),
                get_tolerance())
          << "head " << head_size << " after " << a;
      a += a_count;
      b += b_count;
    }
  }
}

TEST_P(Fused, LinearCrossEntropy) {
  std::vector<std::array<int64_t, 3>> shapes = {{1, 4, 2}, {37, 19, 257}, {130, 32, 9001}};
  // More than one chunk. The emulation would take a minute, and shares that code with the CPU.
  constexpr int64_t kManyClasses = 50257;
  const int64_t chunk = get_logit_chunk_bytes(device()) / kManyClasses / c10::elementSize(type());
  shapes.push_back({is_emulated() ? 3 : chunk + 3, 8, kManyClasses});
  for (const auto& [tokens, width, classes] : shapes) {
    SCOPED_TRACE(std::format("{} x {} x {}", tokens, width, classes));
    const auto p = declare_parameters({{classes, width}, {classes}}, 0.3);
    Head head{p[0]};
    if (tokens == 37 || tokens == 130)
      head = {p[0], p[1], {0.1F, /*backprop_through_max=*/tokens == 37}};
    const Tensor targets = make_random_ids(tokens, classes);
    Tensors losses;
    const auto run = [&](auto op) {
      return [&, op](const Tensors& x) {
        const Loss loss = op(x[0], head, targets, 8);
        losses.push_back(at::cat({loss.per_target, loss.z}));
        return Tensors{loss.scaled_loss};
      };
    };
    expect_matches_reference({make_random_normal({tokens, width}, type())},
                             run(linear_cross_entropy), run(reference::linear_cross_entropy));
    EXPECT_LT(compute_relative_error(losses[0], losses[1]), get_tolerance());
  }
}

TEST_P(Fused, LinearCrossEntropyScalesByIncomingGradient) {
  const auto p = declare_parameters({{257, 19}, {257}}, 0.3);
  Targets targets = make_random_ids(37, 257);
  targets.ids.slice(0, 3, 9).fill_(kernels::kIgnoredTarget);
  targets.weight = targets.ids.new_full({}, 3, at::kFloat);
  for (const double factor : {2.0, -0.05}) {
    SCOPED_TRACE(factor);
    const auto run = [&](auto op) {
      return [&, op](const Tensors& x) {
        return Tensors{op(x[0], {p[0], p[1], {0.1F}}, targets, 8).scaled_loss.mul(factor)};
      };
    };
    expect_matches_reference({make_random_normal({37, 19}, type())}, run(linear_cross_entropy),
                             run(reference::linear_cross_entropy));
  }
}

// Simulates two tensor-parallel ranks, each with half the classes.
TEST_P(Fused, CrossEntropyWithShardedVocabulary) {
  kernels::Backend* fused = runtime::get_backends(device()).back();
  constexpr int64_t kRows = 50, kClasses = 300, kShardSize = kClasses / 2;
  const Tensor logits = make_random_normal({kRows, kClasses}, type()),
               targets = make_random_ids(kRows, kClasses);
  const Tensor statistics = logits.new_zeros({3, kRows}, at::kFloat);  // loss, max and z
  const auto gradient = [&](const Tensor& part, const Tensor& local_targets,
                            const Tensor& row_stats) {
    Tensor copy = part.clone(at::MemoryFormat::Contiguous);
    fused->cross_entropy({.type = runtime::to_kernel_type(type()),
                          .row_count = kRows,
                          .class_count = part.size(1),
                          .stride = part.size(1),
                          .logits = get_pointer(copy),
                          .targets = local_targets.data_ptr<int32_t>(),
                          .losses = get_float_pointer(statistics[0]),
                          .compute_gradient = true,
                          .gradient_scale = 2,
                          .z_loss = {0.1F, /*backprop_through_max=*/true},
                          .z = get_float_pointer(statistics[2]),
                          .is_tensor_parallel = true,
                          .max = get_float_pointer(statistics[1]),
                          .full_row_stats = static_cast<const kernels::CrossEntropy::FullRowStats*>(
                              get_pointer(row_stats))});
    return copy;
  };
  const Tensor expected = gradient(logits, targets, {});
  const Tensor all = statistics.clone();
  for (const int64_t first : {int64_t{0}, kShardSize}) {
    const auto is_in_shard = [first](const Tensor& x) {
      return x.ge(first) & x.lt(first + kShardSize);
    };
    const Tensor row_stats =
        at::stack({all[1], all[2], is_in_shard(logits.argmax(1)).to(at::kFloat)}, 1);
    const Tensor local_targets = targets.sub(first).masked_fill(~is_in_shard(targets), -1);
    EXPECT_LT(compute_relative_error(
                  gradient(logits.narrow(1, first, kShardSize), local_targets, row_stats),
                  expected.narrow(1, first, kShardSize)),
              get_tolerance());
    EXPECT_LT(compute_relative_error(statistics[0], all[0] * is_in_shard(targets)), 1e-6);
  }
}

TEST_P(Fused, AdamWAndSumSquares) {
  for (const int64_t size : {3, 70'001, 1 << 17}) {
    const Tensor start = make_random_normal({size}, at::kFloat);
    const auto make_state = [&] {
      const Tensor master = start.clone(), zero = start.new_zeros({size});
      return AdamWState{master, master.to(type()), zero.clone(), zero.clone(), zero.clone()};
    };
    const AdamWState fused = make_state(), expected_state = make_state();
    for (int64_t step = 1; step <= 3; ++step) {
      expected_state.gradient.copy_(fused.gradient.copy_(make_random_normal({size}, at::kFloat)));
      EXPECT_LT(compute_relative_error(sum_squares(fused.gradient),
                                       reference::sum_squares(fused.gradient)),
                1e-6);
      const AdamWStep settings{.step = step,
                               .lr = 0.1,
                               .beta1 = 0.9,
                               .beta2 = 0.999,
                               .eps = 1e-8,
                               .weight_decay = 0.3,
                               .gradient_scale = 0.5};
      adamw(fused, settings);
      reference::adamw(expected_state, settings);
    }
    EXPECT_LT(compute_relative_error(fused.master, expected_state.master), 1e-6);
    EXPECT_LT(compute_relative_error(fused.first_moment, expected_state.first_moment), 1e-6);
    EXPECT_LT(compute_relative_error(fused.second_moment, expected_state.second_moment), 1e-6);
    EXPECT_TRUE(fused.compute.equal(fused.master.to(type())));
    EXPECT_EQ(fused.gradient.count_nonzero().item<int64_t>(), 0);
    for (const double non_finite : {INFINITY, NAN}) {
      fused.gradient[size - 1].fill_(non_finite);
      EXPECT_FALSE(std::isfinite(sum_squares(fused.gradient).item<double>()));
    }
  }
}

TANDEM_ON_DEVICE_CONFIGS(Fused, tandem::testing::get_device_configs(/*fused=*/true));

}  // namespace
}  // namespace tandem::ops
