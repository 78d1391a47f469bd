// Reads Python's pickle format, protocols 2 to 5, as inert data. Nothing is imported or called: a
// call is a value that stores the function's name and arguments. Invalid input throws ParseError.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string_view>
#include <vector>

namespace tandem::checkpoint {

// Values may be shared and may form cycles.
struct PickleValue {
  enum class Kind { kNone, kInteger, kText, kOpaque, kList, kDict, kGlobal, kCall, kPersistent };

  Kind kind = Kind::kNone;
  // kInteger, which also represents booleans.
  int64_t number = 0;
  // kText; the bytes of kOpaque (floats, long integers); the `module.name` of kGlobal and kCall.
  std::string_view text;
  // The arguments of kCall; the id of kPersistent.
  const PickleValue* operand = nullptr;
  // The items of kList, which also represents tuples; alternating keys and values for kDict and
  // kCall.
  std::vector<const PickleValue*> items;

  // Each of these throws ParseError if the value has another kind.
  int64_t as_integer() const;
  std::string_view as_name() const;
  const std::vector<const PickleValue*>& as_list() const;
  const PickleValue& at(size_t index) const;
};

// Its values refer to `bytes` and `allowed_globals`, which must outlive it.
class Pickle {
 public:
  // Consumes one pickle from the front of `bytes`. Rejects any global not in `allowed_globals`.
  Pickle(std::string_view& bytes, std::span<const std::string_view> allowed_globals);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleValue& root() const { return *root_; }
  // Every value that was read, whether or not it is reachable from the root.
  const std::deque<PickleValue>& values() const { return values_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_;
};

}  // namespace tandem::checkpoint
