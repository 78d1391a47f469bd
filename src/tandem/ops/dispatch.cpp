#include "tandem/ops/dispatch.h"

#include <spdlog/spdlog.h>

#include <array>
#include <format>
#include <ranges>
#include <set>

#include "tandem/ops/check/kernel_check.h"
#include "tandem/runtime/device.h"
#include "tandem/runtime/gpu.h"

namespace tandem::ops {
namespace {

thread_local std::array<kernels::Backend*, std::variant_size_v<kernels::Op>> forced_backends{};
int64_t fallback_count = 0;

std::string_view format_if(bool condition, std::string_view name) { return condition ? name : ""; }

std::string_view format_dropout(const kernels::Dropout& dropout) {
  return format_if(dropout.token_keys != nullptr, " dropout");
}

struct SignatureFormatter {
  std::string operator()(const kernels::Linear& op) const {
    return std::format("linear {}x{}{}{}", op.in_features, op.out_features,
                       format_if(op.fp32_output, " fp32-output"),
                       format_if(!op.is_plain(), " accumulating"));
  }
  std::string operator()(const kernels::Embedding& op) const {
    return std::format("embedding {}{}", op.width, format_dropout(op.dropout));
  }
  std::string operator()(const kernels::Norm& op) const {
    return std::format("{} {}{}{}",
                       op.use_l2_norm ? "l2-norm" : (op.subtract_mean ? "layer-norm" : "rms-norm"),
                       op.width, format_if(op.fp32_output, " post"), format_dropout(op.dropout));
  }
  std::string operator()(const kernels::Rope& op) const {
    return std::format("rope {}/{}x{} dim {}{}{}", op.rotated_head_count, op.width / op.head_size,
                       op.head_size, op.rotary_dim, format_if(!op.is_neox_style, " interleaved"),
                       format_if(op.normalized_head_count > 0, " qk-norm"));
  }
  std::string operator()(const kernels::Attention& op) const {
    const kernels::PackedSequences& sequences = op.sequences;
    return std::format(
        "attention {}/{}x{} length {}{}{}{}{}{}{}", op.head_count,
        op.head_count / op.k.queries_per_kv_head, op.head_size,
        std::bit_ceil<uint64_t>(sequences.max_key_length), format_if(op.causal, " causal"),
        format_if(op.bias != nullptr, " bias"), format_if(op.local_mask.grid_size > 0, " mask"),
        format_if(!sequences.has_contiguous_keys, " cached"),
        format_if(!sequences.is_training, " inference"),
        op.dropout.token_keys != nullptr ? std::format(" dropout {:.3g}", op.dropout.get_rate())
                                         : "");
  }
  std::string operator()(const kernels::Activation& op) const {
    constexpr std::array kNames{"gelu-tanh", "gelu", "relu", "silu", "tanh", "bias"};
    return std::format("{} {}{}{}", kNames.at(std::to_underlying(op.kind)), op.width,
                       format_if(op.gated, " gated"), format_dropout(op.dropout));
  }
  std::string operator()(const kernels::CrossEntropy& op) const {
    return std::format("cross-entropy {}{}{}", op.class_count,
                       format_if(op.z_loss.weight != 0, " z-loss"),
                       format_if(op.z_loss.backprop_through_max, " through-max"));
  }
  std::string operator()(const kernels::OptimizerStep& op) const {
    constexpr std::array kNames{"adamw", "adam-direction", "adafactor-direction",
                                "momentum-direction"};
    return std::format("{}{}", kNames.at(std::to_underlying(op.rule)),
                       format_if(op.quantized, " 8-bit"));
  }
};

}  // namespace

std::string format_signature(const kernels::Op& op) {
  constexpr std::array kTypeNames{"fp32", "bf16", "fp16"};
  const kernels::Type type = std::visit([](const auto& any) { return any.type; }, op);
  return std::format("{} {}", kTypeNames.at(std::to_underlying(type)),
                     std::visit(SignatureFormatter(), op));
}

bool supports(c10::Device device, const kernels::Op& op) {
  // The last backend is the most general, and its `supports` builds no execution plan.
  return std::ranges::any_of(
      std::views::reverse(runtime::get_backends(device)),
      [&](const kernels::Backend* backend) { return backend->supports(op); });
}

kernels::Backend* find_backend(c10::Device device, const kernels::Op& op) {
  if (kernels::Backend* forced = forced_backends.at(op.index())) {
    TORCH_CHECK(forced->supports(op), forced->name(), " does not support ", format_signature(op));
    return forced;
  }
  for (kernels::Backend* backend : runtime::get_backends(device)) {
    if (!backend->supports(op)) continue;
    if (!runtime::is_gpu(device) || passes_kernel_check(*backend, op)) return backend;
    ++fallback_count;
  }
  return nullptr;
}

kernels::Backend* select_backend(c10::Device device, const kernels::Op& op) {
  if (kernels::Backend* backend = find_backend(device, op)) return backend;
  const std::string signature = format_signature(op);
  // These reference implementations materialize every score or logit, which the memory plan
  // excludes.
  const bool needs_kernel = std::holds_alternative<kernels::Attention>(op) ||
                            std::holds_alternative<kernels::CrossEntropy>(op);
  if (runtime::is_gpu(device) && needs_kernel) {
    throw std::runtime_error(
        std::format("no implementation of '{}' passes the kernel check on the {}; see `tandem "
                    "doctor --kernels`, "
                    "or use the device cpu",
                    signature, runtime::get_gpu().name));
  }
  ++fallback_count;
  ++runtime::host_input_count;  // a reference implementation may read the segments on the host
  static std::set<size_t> logged;
  if (logged.insert(op.index()).second) {
    spdlog::log(runtime::is_gpu(device) ? spdlog::level::warn : spdlog::level::info,
                "'{}' has no kernel here, and runs the slower reference implementation", signature);
  }
  return nullptr;
}

int64_t get_fallback_count() { return fallback_count; }

ForcedBackend::ForcedBackend(const kernels::Op& op, kernels::Backend& backend)
    : kind_(op.index()), previous_(std::exchange(forced_backends.at(kind_), &backend)) {}

ForcedBackend::~ForcedBackend() { forced_backends[kind_] = previous_; }

}  // namespace tandem::ops
