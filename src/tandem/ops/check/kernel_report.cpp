#include "tandem/ops/check/kernel_report.h"

#include "tandem/ops/dispatch.h"
#include "tandem/ops/ops.h"

namespace tandem::ops {
namespace {

// With the sizes of GPT-2, Qwen3-0.6B, T5 and DALL-E.
std::vector<kernels::Op> make_typical_ops(kernels::Type type, int64_t length) {
  using namespace kernels;
  using enum OptimizerStep::Rule;
  // Only the presence of these arrays is read.
  static constexpr uint32_t kKey = 0;
  static constexpr float kBias = 0;
  const kernels::Dropout dropout{.token_keys = &kKey,
                                 .threshold = static_cast<uint32_t>(0.1 * 0x1p32)};

  const auto make_attention = [&](int64_t head_count, int64_t group_size, int64_t head_size,
                                  const auto& change) {
    const int64_t width = head_count * head_size;
    Attention op{.type = type,
                 .head_count = head_count,
                 .head_size = head_size,
                 .causal = true,
                 .scale = 0.1F,
                 .q = {nullptr, width},
                 .k = {nullptr, 2 * width / group_size, group_size},
                 .sequences = {.slot_count = 1,
                               .max_query_length = length,
                               .max_key_length = length,
                               .query_count = length,
                               .key_count = length,
                               .has_contiguous_keys = true,
                               .is_square = true,
                               .has_equal_prefixes = true,
                               .is_training = true}};
    change(op);
    return op;
  };
  return {Linear{.type = type, .in_features = 768, .out_features = 3072},
          Linear{.type = type, .in_features = 1024, .out_features = 2048, .accumulate = true},
          Embedding{.type = Type::kFloat32, .width = 768},
          Norm{.type = type, .width = 768, .subtract_mean = true, .eps = 1e-5F},
          Norm{.type = type,
               .width = 768,
               .subtract_mean = true,
               .eps = 1e-5F,
               .dropout = dropout,
               .fp32_output = true},
          Norm{.type = type, .width = 4096, .eps = 1e-5F},
          Activation{.type = type, .width = 3072, .kind = ActivationKind::kGeluTanh},
          Activation{.type = type, .width = 3072, .kind = ActivationKind::kSilu, .gated = true},
          kernels::Rope{.type = type,
                        .width = 2048,
                        .rotated_head_count = 16,
                        .head_size = 128,
                        .rotary_dim = 128,
                        .is_neox_style = true},
          kernels::Rope{.type = type,
                        .width = 2048,
                        .rotated_head_count = 16,
                        .head_size = 128,
                        .rotary_dim = 128,
                        .is_neox_style = true,
                        .normalized_head_count = 16,
                        .eps = 1e-6F},
          make_attention(12, 1, 64, [](Attention&) {}),
          make_attention(12, 1, 64, [&](Attention& op) { op.dropout = dropout; }),
          make_attention(16, 2, 128, [](Attention&) {}),
          make_attention(12, 1, 64, [](Attention& op) { op.causal = false, op.bias = &kBias; }),
          make_attention(16, 1, 64,
                         [](Attention& op) {
                           op.local_mask = {.grid_size = 8, .up = 2, .left = 2, .right = 2};
                         }),
          make_attention(16, 2, 128,
                         [](Attention& op) {
                           op.sequences.has_contiguous_keys = op.sequences.is_square =
                               op.sequences.is_training = false;
                         }),
          CrossEntropy{.type = type, .class_count = 50257},
          OptimizerStep{type, kFlatAdamW},
          OptimizerStep{type, kAdam},
          OptimizerStep{type, kAdam, /*quantized=*/true},
          OptimizerStep{type, kFactored},
          OptimizerStep{type, kMomentum},
          OptimizerStep{type, kMomentum, /*quantized=*/true}};
}

}  // namespace

void check_kernels(const runtime::DeviceConfig& device_config, int64_t timed_token_count,
                   const std::function<void(const KernelReport&)>& report) {
  const int64_t length = std::clamp<int64_t>(timed_token_count, 128, 1024);
  for (const kernels::Op& op :
       make_typical_ops(runtime::to_kernel_type(device_config.get_dtype()), length)) {
    for (kernels::Backend* backend : runtime::get_backends(device_config.device)) {
      if (!backend->supports(op)) continue;
      KernelReport result{format_signature(op), std::string(backend->name()),
                          compare_with_reference(*backend, device_config.device, op)};
      if (timed_token_count > 0 && result.errors.passed()) {
        result.rate = measure_rate(*backend, device_config.device, op, timed_token_count);
      }
      report(result);
    }
  }
}

}  // namespace tandem::ops
