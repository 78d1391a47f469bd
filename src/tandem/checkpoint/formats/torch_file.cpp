// torch.save writes a pickle in which each tensor is a call that views a storage, and each storage
// is a persistent id: ("storage", TYPE, KEY, DEVICE, COUNT). The storage data is outside the
// pickle.
#include <caffe2/serialize/inline_container.h>

#include <utility>
#include <vector>

#include "tandem/checkpoint/formats/mapped_tensor.h"
#include "tandem/checkpoint/formats/pickle.h"
#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/core/error.h"

namespace tandem::checkpoint {
namespace {

using Kind = PickleValue::Kind;
// Flat tensors, by key.
using Storages = std::map<std::string_view, at::Tensor>;

constexpr std::string_view kOrderedDict = "collections.OrderedDict",
                           kTensor = "torch._utils._rebuild_tensor_v2",
                           kParameter = "torch._utils._rebuild_parameter",
                           kParameterWithState = "torch._utils._rebuild_parameter_with_state";

const std::map<std::string_view, at::ScalarType> kStorageTypes = {
    {"torch.DoubleStorage", at::kDouble}, {"torch.FloatStorage", at::kFloat},
    {"torch.HalfStorage", at::kHalf},     {"torch.BFloat16Storage", at::kBFloat16},
    {"torch.LongStorage", at::kLong},     {"torch.IntStorage", at::kInt},
    {"torch.ShortStorage", at::kShort},   {"torch.CharStorage", at::kChar},
    {"torch.ByteStorage", at::kByte},     {"torch.BoolStorage", at::kBool}};

Pickle read_pickle(std::string_view& bytes) {
  static const auto allowed_globals = [] {
    std::vector names{kOrderedDict, kTensor, kParameter, kParameterWithState};
    // A trainer's metrics may be NumPy scalars.
    names.insert(names.end(), {"numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar",
                               "numpy.dtype", "_codecs.encode"});
    // Lightning keys a callback's state by its class.
    names.emplace_back("pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint");
    for (const auto& [name, type] : kStorageTypes) names.push_back(name);
    return names;
  }();
  return Pickle(bytes, allowed_globals);
}

bool is_call(const PickleValue& value, std::string_view function) {
  return value.kind == Kind::kCall && value.text == function;
}

struct StorageId {
  std::string_view key;
  at::ScalarType type;
  int64_t count;

  size_t nbytes() const { return count * c10::elementSize(type); }
  bool operator==(const StorageId&) const = default;
};

StorageId parse_storage_id(const PickleValue& value) {
  if (value.kind != Kind::kPersistent) throw ParseError("a tensor has no storage");
  const PickleValue& id = *value.operand;
  const auto type = kStorageTypes.find(id.at(1).text);
  // The legacy format has a sixth item, which is None unless the storage is a view of another.
  if (id.at(0).as_name() != "storage" || type == kStorageTypes.end() ||
      (id.items.size() > 5 && id.at(5).kind != Kind::kNone)) {
    throw ParseError("a storage is of an unsupported kind");
  }
  return {id.at(2).as_name(), type->second, count_elements({id.at(4).as_integer()})};
}

std::map<std::string_view, StorageId> collect_storage_ids(const Pickle& pickle) {
  std::map<std::string_view, StorageId> ids;
  for (const PickleValue& value : pickle.values()) {
    if (value.kind != Kind::kPersistent) continue;
    const StorageId id = parse_storage_id(value);
    if (ids.emplace(id.key, id).first->second != id) {
      throw ParseError("a storage has two types or sizes");
    }
  }
  return ids;
}

std::vector<int64_t> to_integers(const PickleValue& list) {
  std::vector<int64_t> numbers;
  for (const PickleValue* item : list.as_list()) numbers.push_back(item->as_integer());
  return numbers;
}

// Whether a non-empty view accesses only the first `size` elements of its storage.
bool is_view_in_bounds(int64_t offset, at::IntArrayRef shape, at::IntArrayRef strides,
                       int64_t size) {
  if (offset < 0 || offset >= size) return false;
  int64_t remaining = size - 1 - offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t max_index = shape[axis] - 1;
    if (strides[axis] < 0 || (max_index > 0 && strides[axis] > remaining / max_index)) return false;
    remaining -= max_index * strides[axis];
  }
  return true;
}

at::Tensor rebuild_tensor(std::string_view name, const PickleValue& value,
                          const Storages& storages) {
  const bool is_parameter = is_call(value, kParameter) || is_call(value, kParameterWithState);
  const PickleValue& call = is_parameter ? value.operand->at(0) : value;
  if (!is_call(call, kTensor))
    throw ParseError(std::format("its entry '{}' is not a tensor", name));

  // (storage, offset, shape, strides, requires_grad, hooks[, flags such as a pending negation])
  const PickleValue& arguments = *call.operand;
  const auto storage = storages.find(parse_storage_id(arguments.at(0)).key);
  if (storage == storages.end()) throw ParseError(std::format("the data of {} is missing", name));
  if (arguments.items.size() > 6 && !arguments.at(6).items.empty()) {
    throw ParseError(std::format("{} is a negated or conjugated view", name));
  }
  const at::Tensor& flat = storage->second;
  const int64_t offset = arguments.at(1).as_integer();
  const std::vector<int64_t> shape = to_integers(arguments.at(2)),
                             strides = to_integers(arguments.at(3));
  if (count_elements(shape) == 0) return flat.new_empty(shape);
  if (strides.size() != shape.size() || !is_view_in_bounds(offset, shape, strides, flat.numel())) {
    throw ParseError(std::format("{} is out of bounds of its storage", name));
  }
  return flat.as_strided(shape, strides, offset);
}

// A trainer's checkpoint nests the state dict next to the optimizer state and counters.
const PickleValue* find_state_dict(const PickleValue& root) {
  for (size_t i = 0; root.kind == Kind::kDict && i < root.items.size(); i += 2) {
    const std::string_view key = root.items[i]->text;
    if (key == "model_state_dict" || key == "state_dict") return root.items[i + 1];
  }
  return &root;
}

TensorMap rebuild_state_dict(const PickleValue& root, const Storages& storages) {
  const PickleValue& dict = *find_state_dict(root);
  if (dict.kind != Kind::kDict && !is_call(dict, kOrderedDict)) {
    throw ParseError("it contains no dict of tensors");
  }
  TensorMap tensors;
  const auto add = [&](const PickleValue& key, const PickleValue& value) {
    tensors[std::string(key.as_name())] = rebuild_tensor(key.text, value, storages);
  };
  // Python 2 pickles an OrderedDict's items as a constructor argument.
  if (dict.operand != nullptr && !dict.operand->as_list().empty()) {
    for (const PickleValue* pair : dict.operand->at(0).as_list()) add(pair->at(0), pair->at(1));
  }
  for (size_t i = 0; i < dict.items.size(); i += 2) add(*dict.items[i], *dict.items[i + 1]);
  return tensors;
}

// Views the members of a zip file in place, which works because torch.save compresses none.
class ZipArchive {
 public:
  ZipArchive(const io::Path& path, std::string_view bytes)
      : bytes_(bytes), reader_(path.string()) {}

  bool has_member(const std::string& name) { return reader_.hasRecord(name); }

  std::string_view get_member(const std::string& name) {
    constexpr size_t kMethodOffset = 8;
    std::string_view header = bytes_, data = bytes_;
    read_bytes(header, reader_.getRecordHeaderOffset(name) + kMethodOffset);
    if (read_uint(header, 2) != 0)
      throw ParseError("its zip archive was repacked with compression");
    read_bytes(data, reader_.getRecordOffset(name));
    data = read_bytes(data, reader_.getRecordSize(name));
    total_size_ += data.size();
    if (total_size_ > bytes_.size()) throw ParseError("the members of its zip archive overlap");
    return data;
  }

 private:
  std::string_view bytes_;
  caffe2::serialize::PyTorchStreamReader reader_;
  size_t total_size_ = 0;
};

// The pickle is the member data.pkl, and each storage is the member data/KEY.
TensorMap read_zip(const io::Path& path, const MappedFilePtr& file) try {
  ZipArchive archive(path, file->bytes());
  if (archive.has_member("byteorder") && archive.get_member("byteorder") != "little") {
    throw ParseError("it is not little-endian");
  }
  std::string_view bytes = archive.get_member("data.pkl");
  const Pickle pickle = read_pickle(bytes);
  Storages storages;
  for (const auto& [key, id] : collect_storage_ids(pickle)) {
    const std::string_view data = archive.get_member(std::format("data/{}", key));
    if (data.size() != id.nbytes()) throw ParseError("a storage has the wrong size");
    storages[key] = make_flat_tensor(file, data, id.type);
  }
  return rebuild_state_dict(pickle.root(), storages);
} catch (const c10::Error&) {
  throw ParseError("its zip archive is corrupt or truncated");
}

// Five pickles (a magic number, a version, system information, the object, and the storage keys),
// then each storage as a count and its elements, little-endian on any machine.
TensorMap read_legacy(const MappedFilePtr& file) {
  constexpr std::string_view kMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  constexpr int64_t kVersion = 1001;
  std::string_view bytes = file->bytes();
  if (!bytes.starts_with('\x80') || read_pickle(bytes).root().text != kMagic ||
      read_pickle(bytes).root().as_integer() != kVersion) {
    throw ParseError("it was not written by torch.save");
  }
  read_pickle(bytes);
  const Pickle pickle = read_pickle(bytes), keys = read_pickle(bytes);
  const auto ids = collect_storage_ids(pickle);
  Storages storages;
  for (const PickleValue* key : keys.root().as_list()) {
    const auto id = ids.find(key->as_name());
    if (id == ids.end() || std::cmp_not_equal(read_uint(bytes, 8), id->second.count)) {
      throw ParseError("a storage has the wrong key or size");
    }
    storages[id->first] =
        make_flat_tensor(file, read_bytes(bytes, id->second.nbytes()), id->second.type);
  }
  return rebuild_state_dict(pickle.root(), storages);
}

}  // namespace

TensorMap read_torch_file(const io::Path& path) {
  const MappedFilePtr file = map_weights(path);
  try {
    return file->bytes().starts_with("PK\3\4") ? read_zip(path, file) : read_legacy(file);
  } catch (const ParseError& error) {
    throw UserError(
        "cannot read {} as a PyTorch state dict: {}; download it again, or save the model with "
        "save_pretrained",
        path.string(), error.what());
  }
}

}  // namespace tandem::checkpoint
