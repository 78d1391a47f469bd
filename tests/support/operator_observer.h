// Observes the ATen operators that this thread calls.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <functional>
#include <set>

namespace tandem::testing {

// While it exists, `callback` is called after each outermost operator. Observers nest.
class OperatorObserver {
 public:
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
  using Callback = std::function<void(const c10::OperatorHandle& op, const c10::Stack& arguments,
                                      const c10::Stack& results)>;

  explicit OperatorObserver(Callback callback)
      : callback_(std::move(callback)), outer_(std::exchange(innermost, this)) {
    [[maybe_unused]] static const torch::Library library = [] {
      torch::Library fallback(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
      fallback.fallback(torch::CppFunction::makeFromBoxedFunction<observe>());
      return fallback;
    }();
  }
  OperatorObserver(const OperatorObserver&) = delete;
  OperatorObserver& operator=(const OperatorObserver&) = delete;
  ~OperatorObserver() { innermost = outer_; }

 private:
  static void observe(const c10::OperatorHandle& op, c10::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard not_nested(kKey);
    const auto get_last = [&](size_t count) {
      return c10::Stack(stack->end() - count, stack->end());
    };
    const c10::Stack arguments = get_last(op.schema().arguments().size());
    op.callBoxed(stack);
    for (const OperatorObserver* observer = innermost; observer != nullptr;
         observer = observer->outer_) {
      observer->callback_(op, arguments, get_last(op.schema().returns().size()));
    }
  }

  static inline OperatorObserver* innermost = nullptr;
  Callback callback_;
  OperatorObserver* outer_;
  c10::impl::IncludeDispatchKeyGuard enabled_{kKey};
};

// Whether the call makes the host wait for a GPU: it returns a value or a shape that depends on
// device memory, or is a blocking copy to a device that it names.
inline bool is_synchronizing(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  static const std::set<std::string> names = {"aten::item",       "aten::_local_scalar_dense",
                                              "aten::is_nonzero", "aten::equal",
                                              "aten::nonzero",    "aten::masked_select"};
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() != "aten::to") return names.contains(schema.name());
  // The gradient of a cast is a cast that also names its own device.
  if (schema.overload_name() == "dtype_layout" && !arguments[1].isNone() &&
      arguments[1].toScalarType() != arguments[0].toTensor().scalar_type()) {
    return false;
  }
  const auto device = schema.argumentIndexWithName("device");
  return device && arguments[*device].isDevice() &&
         !arguments[schema.argumentIndexWithName("non_blocking").value()].toBool();
}

}  // namespace tandem::testing
