#include "tandem/checkpoint/formats/pickle.h"

#include <algorithm>
#include <format>
#include <map>
#include <string>
#include <utility>

#include "tandem/checkpoint/formats/mapped_tensor.h"
#include "tandem/core/strings.h"

namespace tandem::checkpoint {
namespace {

using Kind = PickleValue::Kind;

// A tensor needs about 35 instructions, and an instruction under 100 bytes of memory.
constexpr int64_t kMaxInstructions = 4'000'000;
constexpr size_t kMaxNesting = 64, kMaxNameBytes = 1024;

// As Python's pickletools lists them.
enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersistentId = 'Q',
  kReduce = 'R',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProtocol = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8A,
  kShortBinUnicode = 0x8C,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

void require(bool condition, std::string_view expected_item) {
  if (!condition)
    throw ParseError(std::format("its pickle lacks {} where one is expected", expected_item));
}

// The pickle stack machine.
class Unpickler {
 public:
  Unpickler(std::string_view& bytes, std::span<const std::string_view> allowed_globals,
            std::deque<PickleValue>& values)
      : bytes_(bytes), allowed_globals_(allowed_globals), values_(values) {}

  const PickleValue* run() {
    for (int64_t count = 0; count < kMaxInstructions; ++count) {
      const auto opcode = static_cast<Opcode>(read_integer(1));
      if (opcode == kStop) return pop();
      execute_opcode(opcode);
    }
    throw ParseError(
        std::format("its pickle has over {} instructions", format_integer(kMaxInstructions)));
  }

 private:
  using Items = std::vector<const PickleValue*>;

  // clang-format off
  void execute_opcode(Opcode opcode) {
    switch (opcode) {
      case kProtocol:        read_integer(1); return;
      case kFrame:           read_integer(8); return;
      case kMark:            return push_mark();
      case kNone:            return push({});
      case kNewFalse:
      case kNewTrue:         return push_integer(opcode == kNewTrue ? 1 : 0);
      case kBinInt1:         return push_integer(read_integer(1));
      case kBinInt2:         return push_integer(read_integer(2));
      case kBinInt:          return push_integer(static_cast<int32_t>(read_integer(4)));
      case kLong1:           return push_long(read_integer(1));
      case kBinFloat:        return push_bytes(Kind::kOpaque, 8);
      case kShortBinString:
      case kShortBinUnicode: return push_bytes(Kind::kText, read_integer(1));
      case kBinUnicode:      return push_bytes(Kind::kText, read_integer(4));
      case kEmptyDict:       return push({.kind = Kind::kDict});
      case kEmptyList:
      case kEmptyTuple:      return push({.kind = Kind::kList});
      case kTuple1:
      case kTuple2:
      case kTuple3:          return push({.kind = Kind::kList, .items = pop(opcode - kTuple1 + 1)});
      case kTuple:           return push({.kind = Kind::kList, .items = pop_to_mark()});
      case kAppend:          return append(pop(1));
      case kAppends:         return append(pop_to_mark());
      case kSetItem:         return set_items(pop(2));
      case kSetItems:        return set_items(pop_to_mark());
      case kBinPut:          return store_in_memo(read_integer(1));
      case kLongBinPut:      return store_in_memo(read_integer(4));
      case kMemoize:         return store_in_memo(memo_.size());
      case kBinGet:          return load_from_memo(read_integer(1));
      case kLongBinGet:      return load_from_memo(read_integer(4));
      case kGlobal:          return push_global({read_line(), read_line()});
      case kStackGlobal:     return push_stack_global(pop(2));
      case kReduce:          return push_call(pop(2));
      case kBinPersistentId: return push({.kind = Kind::kPersistent, .operand = pop()});
      // Attributes, such as a state dict's _metadata, are dropped.
      case kBuild:           pop(); return;
      default:
        throw ParseError(std::format("its pickle has the unsupported instruction {:#04x}",
                                    static_cast<int>(opcode)));
    }
  }
  // clang-format on

  uint64_t read_integer(size_t size) { return read_uint(bytes_, size); }

  std::string_view read_line() {
    const size_t size = bytes_.substr(0, kMaxNameBytes).find('\n');
    require(size != std::string_view::npos, "a name");
    return read_bytes(bytes_, size + 1).substr(0, size);
  }

  void push(PickleValue value) { stack_.push_back(&values_.emplace_back(std::move(value))); }
  void push_integer(int64_t value) { push({.kind = Kind::kInteger, .number = value}); }
  void push_bytes(Kind kind, uint64_t size) {
    push({.kind = kind, .text = read_bytes(bytes_, size)});
  }

  // Two's complement, in `size` bytes.
  void push_long(size_t size) {
    if (size > 8) return push_bytes(Kind::kOpaque, size);
    const size_t unused_bit_count = (64 - 8 * size) % 64;
    push_integer(static_cast<int64_t>(read_integer(size) << unused_bit_count) >> unused_bit_count);
  }

  void push_global(const std::pair<std::string_view, std::string_view>& module_and_name) {
    std::string name = std::format("{}.{}", module_and_name.first, module_and_name.second);
    const auto found = std::ranges::find(allowed_globals_, name);
    if (found == allowed_globals_.end()) {
      std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
      throw ParseError(std::format("it needs {}, and pickled code is never run", name));
    }
    push({.kind = Kind::kGlobal, .text = *found});
  }

  void push_stack_global(const Items& names) {
    push_global({names[0]->as_name(), names[1]->as_name()});
  }

  void push_call(const Items& call) {
    require(call[0]->kind == Kind::kGlobal, "a function");
    push({.kind = Kind::kCall, .text = call[0]->text, .operand = call[1]});
  }

  void append(const Items& items) {
    require(top().kind == Kind::kList, "a list");
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  void set_items(const Items& items) {
    require(top().kind == Kind::kDict || top().kind == Kind::kCall, "a dict");
    require(items.size() % 2 == 0, "a value");
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  void store_in_memo(uint64_t key) { memo_[key] = &top(); }

  void load_from_memo(uint64_t key) {
    require(memo_.contains(key), "an earlier value");
    stack_.push_back(memo_[key]);
  }

  void push_mark() {
    if (marks_.size() == kMaxNesting) {
      throw ParseError(std::format("its pickle nests deeper than {} levels", kMaxNesting));
    }
    marks_.push_back(stack_.size());
  }

  // The number of values above the last mark.
  size_t count_above_mark() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  PickleValue& top() {
    require(count_above_mark() > 0, "a value");
    return *stack_.back();
  }

  Items pop(size_t count) {
    require(count_above_mark() >= count, "a value");
    Items items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  const PickleValue* pop() { return pop(1)[0]; }

  Items pop_to_mark() {
    require(!marks_.empty(), "a mark");
    Items items = pop(count_above_mark());
    marks_.pop_back();
    return items;
  }

  std::string_view& bytes_;
  std::span<const std::string_view> allowed_globals_;
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, PickleValue*> memo_;
};

}  // namespace

int64_t PickleValue::as_integer() const {
  require(kind == Kind::kInteger, "an integer");
  return number;
}

std::string_view PickleValue::as_name() const {
  require(kind == Kind::kText && text.size() <= kMaxNameBytes, "a name");
  return text;
}

const std::vector<const PickleValue*>& PickleValue::as_list() const {
  require(kind == Kind::kList, "a list");
  return items;
}

const PickleValue& PickleValue::at(size_t index) const {
  require(index < as_list().size(), "an item");
  return *items[index];
}

Pickle::Pickle(std::string_view& bytes, std::span<const std::string_view> allowed_globals)
    : root_(Unpickler(bytes, allowed_globals, values_).run()) {}

}  // namespace tandem::checkpoint
