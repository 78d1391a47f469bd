#include <torch/version.h>

#include <iostream>

#include "tandem/cli/commands.h"
#include "tandem/core/strings.h"
#include "tandem/ops/check/kernel_report.h"
#include "tandem/runtime/device.h"
#include "tandem/train/benchmark.h"

namespace tandem::cli {
namespace {

void print_field(std::string_view name, std::string_view value) {
  std::cout << std::format("{:12}{}\n", name, value) << std::flush;
}

void check_device(runtime::DeviceKind kind, const std::string& name) {
  const runtime::DeviceConfig device_config =
      runtime::resolve_device(kind, runtime::Precision::kAuto);
  const auto peak = runtime::get_peak_flops(device_config);
  print_field(
      name, std::format("{}, {} free{}", device_config.to_string(),
                        format_bytes(runtime::get_available_bytes(device_config.device)),
                        peak ? std::format(", peak {} GFLOP/s", format_integer(*peak / 1e9)) : ""));
  if (!train::run_overfit_check(kind))
    throw std::runtime_error("a small model does not learn on the " + name);
  print_field("", "a small model learns");
}

void run_doctor() {
  print_field("tandem", TANDEM_VERSION " on LibTorch " TORCH_VERSION);
  const auto format_feature = [](int option, const char* consequence) {
    return option != 0 ? std::string("yes") : std::format("no: {}", consequence);
  };
  print_field("kernels", format_feature(TANDEM_CPU_KERNELS,
                                        "the CPU runs the slow reference implementations"));
  print_field("gzip, zstd", format_feature(TANDEM_ARROW, "corpora must be uncompressed"));
  print_field("downloads",
              format_feature(TANDEM_CURL, "models must be in local directories or the cache"));
  check_device(runtime::DeviceKind::kCpu, "cpu");
  if (runtime::is_cuda_available()) {
    check_device(runtime::DeviceKind::kCuda, "gpu");
  } else {
    print_field("gpu", TANDEM_CUDA ? "none detected" : "this build has no CUDA");
  }
}

void print_kernels() {
  const runtime::DeviceConfig device_config =
      runtime::resolve_device(runtime::DeviceKind::kAuto, runtime::Precision::kAuto);
  constexpr auto kRowFormat = "{:62}{:11}{:>9}{:>10}  {}\n";
  std::cout << device_config.to_string() << '\n'
            << std::format(kRowFormat, "op", "kernel", "forward", "backward", "rate");
  int64_t failure_count = 0;
  // Enough tokens to saturate the device.
  const int64_t token_count = device_config.device.is_cuda() ? 32768 : 256;
  ops::check_kernels(device_config, token_count, [&](const ops::KernelReport& report) {
    const ops::KernelErrors& errors = report.errors;
    if (!errors.passed()) ++failure_count;
    std::cout << std::format(kRowFormat, report.signature, report.implementation,
                             std::format("{:.1e}", errors.forward),
                             std::format("{:.1e}", errors.backward),
                             errors.passed() ? report.rate : "FAILED " + errors.failure)
              << std::flush;
  });
  if (failure_count > 0) {
    throw std::runtime_error(std::format("{} kernels differ from the reference", failure_count));
  }
}

}  // namespace

void add_doctor_command(CLI::App& app) {
  CLI::App* command =
      app.add_subcommand("doctor", "Show the capabilities of this build and machine");
  const CLI::Option* kernels = command->add_flag(
      "--kernels", "List each op's implementations, with their relative errors and throughput");
  command->callback([kernels] { kernels->count() > 0 ? print_kernels() : run_doctor(); });
}

}  // namespace tandem::cli
