#pragma once

#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

namespace tandem::tokenizer {

// A map from non-empty strings to ids that finds all the keys with which a text starts.
class Trie {
 public:
  // The keys' total length must not exceed `total_size` bytes.
  explicit Trie(size_t total_size) : nodes_(std::bit_ceil(total_size + total_size / 4 + 2)) {}

  void set(std::string_view key, int32_t id) {
    int32_t node = kRoot;
    for (const char byte : key) {
      const int32_t parent = node;
      node = find_slot(parent, byte);
      nodes_[node].parent = parent;
      nodes_[node].byte = byte;
    }
    nodes_[node].id = id;
  }

  // Calls `callback(size, id)` for each key that is a prefix of `text`, from shortest to longest.
  template <typename Callback>
  void for_each_prefix(std::string_view text, const Callback& callback) const {
    int32_t node = kRoot;
    for (size_t i = 0; i < text.size(); ++i) {
      node = find_slot(node, text[i]);
      if (nodes_[node].parent == kFree) return;
      if (nodes_[node].id >= 0) callback(i + 1, nodes_[node].id);
    }
  }

 private:
  static constexpr int32_t kRoot = -1, kFree = -2;
  struct Node {
    int32_t parent = kFree, id = -1;
    char byte = 0;
  };

  // The index of the slot with this child, or else of the free slot where it would be inserted.
  int32_t find_slot(int32_t parent, char byte) const {
    const uint64_t edge = static_cast<uint64_t>(parent) << 8 | static_cast<unsigned char>(byte);
    for (size_t index = edge * 0x9E3779B97F4A7C15 >> 32;; ++index) {
      index &= nodes_.size() - 1;
      const Node& node = nodes_[index];
      if (node.parent == kFree || (node.parent == parent && node.byte == byte)) {
        return static_cast<int32_t>(index);
      }
    }
  }

  // An open-addressed table, in which a node's number is its slot.
  std::vector<Node> nodes_;
};

}  // namespace tandem::tokenizer
