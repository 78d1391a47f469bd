// A safetensors file consists of an 8-byte header length, a JSON header with each tensor's dtype,
// shape and byte range, and the tensor data, with no gap or overlap.
#include <algorithm>
#include <tuple>

#include <nlohmann/json.hpp>

#include "tandem/checkpoint/formats/mapped_tensor.h"
#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/direct_io_writer.h"
#include "tandem/io/hash.h"
#include "tandem/io/progress_counter.h"

namespace tandem::checkpoint {
namespace {

using nlohmann::json;

// The limit of the reference implementation.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

struct DtypeInfo {
  std::string_view name;
  at::ScalarType scalar;
};

// In the order that the reference implementation writes them: widest first, so all are aligned.
constexpr DtypeInfo kDtypes[] = {{"U64", at::kUInt64},
                                 {"I64", at::kLong},
                                 {"F64", at::kDouble},
                                 {"F32", at::kFloat},
                                 {"U32", at::kUInt32},
                                 {"I32", at::kInt},
                                 {"BF16", at::kBFloat16},
                                 {"F16", at::kHalf},
                                 {"U16", at::kUInt16},
                                 {"I16", at::kShort},
                                 {"F8_E4M3", at::kFloat8_e4m3fn},
                                 {"F8_E5M2", at::kFloat8_e5m2},
                                 {"I8", at::kChar},
                                 {"U8", at::kByte},
                                 {"BOOL", at::kBool}};

struct HeaderEntry {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;
  int64_t begin, end;
};

bool is_nonnegative_integer_list(const json& list) {
  return list.is_array() && std::ranges::all_of(list, [](const json& item) {
           return item.is_number_unsigned() && item.get<int64_t>() >= 0;
         });
}

HeaderEntry parse_entry(const std::string& name, json& fields) {
  if (!fields.is_object() || !fields["dtype"].is_string() ||
      !is_nonnegative_integer_list(fields["shape"]) ||
      !is_nonnegative_integer_list(fields["data_offsets"]) || fields["data_offsets"].size() != 2) {
    throw ParseError(std::format("{} lacks a valid dtype, shape or data_offsets", name));
  }
  const std::string dtype = fields["dtype"];
  const DtypeInfo* type = std::ranges::find(kDtypes, dtype, &DtypeInfo::name);
  if (type == std::end(kDtypes)) {
    throw ParseError(std::format("{} has the unsupported type {}", name, dtype));
  }
  HeaderEntry entry{name, type->scalar, fields["shape"], fields["data_offsets"][0],
                    fields["data_offsets"][1]};
  const int64_t size = count_elements(entry.shape) * c10::elementSize(entry.type);
  if (entry.end - entry.begin != size) {
    throw ParseError(std::format("the shape of {} needs {} bytes, but its data_offsets span {}",
                                 name, size, entry.end - entry.begin));
  }
  return entry;
}

// Consumes the header from `bytes`, and returns its entries sorted by data offset.
std::vector<HeaderEntry> read_header(std::string_view& bytes, const io::Path& path) {
  const uint64_t size = read_uint(bytes, 8);
  if (size > kMaxHeaderBytes) {
    throw ParseError(std::format("its header claims {} bytes, over the limit of {}", size,
                                 format_integer(kMaxHeaderBytes)));
  }
  json header = io::parse_json(read_bytes(bytes, size), "the header of " + path.string());
  if (!header.is_object()) throw ParseError("its header is not a JSON object");
  header.erase("__metadata__");
  std::vector<HeaderEntry> entries;
  for (const auto& item : header.items()) entries.push_back(parse_entry(item.key(), item.value()));
  std::ranges::sort(entries, {}, [](const HeaderEntry& e) { return std::pair(e.begin, e.end); });
  return entries;
}

}  // namespace

TensorMap read_safetensors(const io::Path& path) {
  const MappedFilePtr file = map_weights(path);
  try {
    std::string_view bytes = file->bytes();
    TensorMap tensors;
    int64_t end = 0;
    for (const HeaderEntry& entry : read_header(bytes, path)) {
      if (entry.begin != std::exchange(end, entry.end)) {
        throw ParseError(std::format("{} overlaps another tensor or follows a gap", entry.name));
      }
      const std::string_view data = read_bytes(bytes, entry.end - entry.begin);
      tensors[entry.name] = make_flat_tensor(file, data, entry.type).view(entry.shape);
    }
    if (!bytes.empty()) throw ParseError(std::format("{} bytes follow the tensors", bytes.size()));
    return tensors;
  } catch (const ParseError& error) {
    throw UserError("cannot read {} as safetensors: {}; download or save it again", path.string(),
                    error.what());
  }
}

std::vector<at::Tensor> split_into_chunks(const at::Tensor& tensor) {
  constexpr int64_t kChunkElements = 1 << 21;
  if (tensor.numel() <= kChunkElements) return {tensor};
  return tensor.split(std::max<int64_t>(1, kChunkElements / (tensor.numel() / tensor.size(0))));
}

std::string write_safetensors(const io::Path& path, const TensorMap& tensors) {
  LazyTensorMap lazy;
  for (const auto& [name, tensor] : tensors) lazy[name] = LazyTensor::from_tensor(tensor);
  return write_safetensors(path, lazy);
}

std::string write_safetensors(const io::Path& path, const LazyTensorMap& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::vector<const LazyTensor*> write_order;
  size_t end = 0;
  for (const DtypeInfo& type : kDtypes) {
    for (const auto& [name, tensor] : tensors) {
      if (tensor.dtype != type.scalar) continue;
      header += std::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                            json(name).dump(), type.name, json(tensor.shape).dump(), end,
                            end + tensor.nbytes());
      end += tensor.nbytes();
      write_order.push_back(&tensor);
    }
  }
  if (write_order.size() != tensors.size()) {
    throw std::invalid_argument("write_safetensors: a tensor has an unsupported type");
  }
  header += '}';
  header.append(-header.size() % 8, ' ');

  io::DirectIoWriter file(path);
  io::Hash hash;
  const auto write = [&](const void* data, size_t size) {
    // Blocks of this size stay in the CPU cache between hashing and writing.
    constexpr size_t kBlockSize = 1 << 19;
    const std::string_view bytes(static_cast<const char*>(data), size);
    for (size_t offset = 0; offset < size; offset += kBlockSize) {
      hash.add(bytes.substr(offset, kBlockSize));
      file.write(bytes.substr(offset, kBlockSize));
    }
  };
  const uint64_t header_size = header.size();
  write(&header_size, sizeof header_size);
  write(header.data(), header.size());
  for (const LazyTensor* tensor : write_order) {
    for (const at::Tensor& chunk : split_into_chunks(tensor->compute().detach())) {
      const at::Tensor dense = chunk.to(tensor->dtype).contiguous().cpu();
      write(dense.const_data_ptr(), dense.nbytes());
      io::report_progress();
    }
  }
  file.finish();
  return hash.to_hex();
}

}  // namespace tandem::checkpoint
