// The libFuzzer targets; $FUZZ selects one. A parser may reject its input with UserError. Any other
// failure is a bug.
#include <cstring>
#include <fstream>
#include <ranges>

#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/core/error.h"
#include "tandem/data/cache/token_store.h"
#include "tandem/data/readers/documents.h"
#include "tandem/swarm/protocol/wire.h"
#include "tandem/tokenizer/tokenizer.h"
#include "unit/swarm/simulation.h"

namespace tandem {
namespace {

using Bytes = std::string_view;

// Writes `bytes` to the file `name` in the working directory.
io::Path write_input_file(const io::Path& name, Bytes bytes) {
  std::ofstream(name, std::ios::binary) << bytes;
  return name;
}

// Copying a tensor reads all the memory that it views.
void read_all_tensors(const checkpoint::TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.numel() < 1 << 20) tensor.clone();
  }
}

void fuzz_safetensors(Bytes bytes) {
  read_all_tensors(checkpoint::read_safetensors(write_input_file("weights", bytes)));
}

void fuzz_pickle(Bytes bytes) {
  read_all_tensors(checkpoint::read_torch_file(write_input_file("weights", bytes)));
}

// Tests `bytes` as a file, and as the content of a record with valid checksums.
void fuzz_tfrecord(Bytes bytes) {
  const auto append_checksum = [](Bytes part) {
    return std::string(part) + swarm::wire::encode(io::compute_tfrecord_checksum(part));
  };
  const std::string file =
      append_checksum(swarm::wire::encode(bytes.size())) + append_checksum(bytes);
  const auto reader = data::open_tfrecord_reader(
      {write_input_file("ids", bytes.starts_with('\n') ? file : bytes)}, {});
  while (reader->next()) continue;
}

// Tests `bytes` as a file, and with a valid hash, which simulates a store that is too large to be
// verified.
void fuzz_token_store(Bytes bytes) {
  constexpr size_t kTrailerBytes = 80, kCountsBytes = 32;
  std::string file(bytes);
  if (file.size() >= kTrailerBytes && file.size() % 16 == 0) {
    uint64_t counts[4];  // tokens, documents, empty documents, a token's size
    std::memcpy(counts, &file[file.size() - kTrailerBytes], kCountsBytes);
    const Bytes body = bytes.substr(0, bytes.size() - kTrailerBytes);
    const Bytes ends = body.substr(body.size() - std::min(body.size(), 8 * counts[1]));
    const std::string tokens = io::Hash().add(body.substr(0, counts[0] * counts[3])).to_hex();
    io::Hash()
        .add(tokens)
        .add(io::Hash().add(ends).to_hex())
        .to_hex()
        .copy(&file[body.size() + kCountsBytes], 32);
  }
  const auto store = data::TokenStore::open(write_input_file("store", file));
  if (!store) return;
  std::vector<int32_t> ids;
  for (const int64_t end : store->document_ends()) {
    store->append_tokens(std::ssize(ids), end - std::ssize(ids), ids);
  }
}

// The input is the files of a directory, joined by kSeparator. The first byte of each selects its
// name.
void fuzz_tokenizer(Bytes bytes) {
  constexpr Bytes kSeparator = "\xff\xfe\xfd";
  constexpr std::array kNames = {"tokenizer.json", "tokenizer_config.json", "vocab.json",
                                 "merges.txt",     "added_tokens.json",     "spiece.model"};
  std::filesystem::create_directory("tokenizer");
  for (const char* name : kNames) std::filesystem::remove(io::Path("tokenizer") / name);
  for (const auto part : std::views::split(bytes, kSeparator)) {
    if (part.empty()) continue;
    write_input_file(io::Path("tokenizer") / kNames[static_cast<uint8_t>(part[0]) % kNames.size()],
                     Bytes(part.begin() + 1, part.end()));
  }
  const auto tokenizer = tokenizer::load_tokenizer("tokenizer");
  constexpr Bytes kText = "The cat's  <|endoftext|></s> e\u0301 \u732b 12\n\U0001F600 <a> ";
  std::vector<int32_t> ids;
  for (const auto special : {tokenizer::SpecialText::kPlain, tokenizer::SpecialText::kToken}) {
    tokenizer->encode(kText, special, ids);
  }
  tokenizer->find_last_boundary(kText);
  tokenizer->decode(ids);
  tokenizer->compute_fingerprint();
  ids.push_back(tokenizer->eos_token_id());
  for (const int32_t id : ids) {
    if (id < 0 || id >= tokenizer->size())
      throw std::logic_error("an id is outside the vocabulary");
  }
}

void fuzz_message(Bytes bytes) try {
  swarm::decode_message(swarm::Blob(std::string(bytes)));
} catch (const ParseError&) {
  return;
}

// One of three peers overwrites bytes of its outgoing messages, and the others process those that
// still decode. The first input byte selects that peer. Each following group of five is an edit:
// the message type, the first affected message, the number of further messages, the offset and the
// new value.
void fuzz_swarm_member(Bytes bytes) {
  using namespace swarm;
  if (bytes.empty()) return;
  const std::vector<uint8_t> edits(bytes.begin(), bytes.end());
  std::array<int, std::variant_size_v<Message>> sent{};
  const auto corrupt_message = [&](PeerId /*to*/, Message& message) {
    std::string wire = wire::encode(message);
    const int number = sent[message.index()]++;
    for (size_t i = 1; i + 5 <= edits.size(); i += 5) {
      const bool is_selected = edits[i] % sent.size() == message.index() &&
                               number >= edits[i + 1] % 32 &&
                               number <= edits[i + 1] % 32 + edits[i + 2];
      if (is_selected) wire[edits[i + 3] % wire.size()] = static_cast<char>(edits[i + 4]);
    }
    try {
      message = decode_message(Blob(wire));
      return true;
    } catch (const ParseError&) {
      return false;
    }
  };
  simulation::Simulator simulator({.tick_seconds = 0.1, .snapshot_chunk_count = 2}, /*seed=*/0);
  for (int index = 0; index < 3; ++index) {
    simulator.add_peer(index == edits[0] % 3
                           ? simulation::PeerSpec{.intercept_message = corrupt_message}
                           : simulation::PeerSpec{});
  }
  simulator.run_for(6);
}

}  // namespace
}  // namespace tandem

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  using namespace tandem;
  static const auto target =
      std::map<std::string, void (*)(Bytes)>{
          {"safetensors", fuzz_safetensors},  {"pickle", fuzz_pickle},
          {"tfrecord", fuzz_tfrecord},        {"token_store", fuzz_token_store},
          {"tokenizer", fuzz_tokenizer},      {"message", fuzz_message},
          {"swarm_member", fuzz_swarm_member}}
          .at(io::get_env("FUZZ").value());
  target({data, size});
  return 0;
} catch (const tandem::UserError&) {
  return 0;
}
