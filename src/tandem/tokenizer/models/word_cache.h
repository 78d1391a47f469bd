#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace tandem::tokenizer {

// A per-thread cache of the ids of short words, which avoids encoding most words.
class WordCache {
 public:
  // `get_word_size(rest)` returns the length of the next word. `encode_word(word)` appends to
  // `ids`.
  template <typename GetWordSize, typename EncodeWord>
  void encode(std::string_view text, std::vector<int32_t>& ids, const GetWordSize& get_word_size,
              const EncodeWord& encode_word) const;

 private:
  static constexpr int kCacheBits = 17;
  static constexpr size_t kMaxCachedIds = 10, kPrefetchWordCount = 64;
  static constexpr uint64_t kHashMultiplier1 = 0x9E3779B97F4A7C15,
                            kHashMultiplier2 = 0xBF58476D1CE4E5B9;

  // A word's bytes, then zeros, then its length in the last byte.
  struct WordKey {
    static constexpr size_t kMaxSize = 15;
    uint64_t low = 0, high = 0;

    // The key of the first `size` bytes of the text.
    static WordKey from_text(std::string_view text, size_t size) {
      uint64_t halves[2] = {};
      if (text.size() >= sizeof halves) [[likely]] {
        std::memcpy(halves, text.data(), sizeof halves);
      } else {
        std::memcpy(halves, text.data(), size);
      }
      static constexpr auto kMasks = [] {
        std::array<std::array<uint64_t, 2>, kMaxSize + 1> masks{};
        for (size_t bytes = 0; bytes <= kMaxSize; ++bytes) {
          for (size_t i = 0; i < bytes; ++i) masks[bytes][i / 8] |= uint64_t{0xFF} << (i % 8 * 8);
        }
        return masks;
      }();
      return {halves[0] & kMasks[size][0], (halves[1] & kMasks[size][1]) | size << 56};
    }

    // Its top bits are the well-mixed ones.
    uint64_t hash() const { return (low + high * kHashMultiplier2) * kHashMultiplier1; }
    bool operator==(const WordKey&) const = default;
  };

  // One cache line. A word evicts any other word with the same slot.
  struct alignas(64) CachedWord {
    WordKey key;
    uint32_t owner = 0, count = 0;
    std::array<int32_t, kMaxCachedIds> ids{};
  };

  static CachedWord* get_thread_local_entries() {
    thread_local std::vector<CachedWord> words(size_t{1} << kCacheBits);
    return words.data();
  }

  static inline std::atomic<uint32_t> last_serial_ = 0;
  // Distinguishes this object's entries from those of other tokenizers; never 0.
  uint32_t serial_ = ++last_serial_;
};

template <typename GetWordSize, typename EncodeWord>
void WordCache::encode(std::string_view text, std::vector<int32_t>& ids,
                       const GetWordSize& get_word_size, const EncodeWord& encode_word) const {
  CachedWord* const cache = get_thread_local_entries();
  struct Word {
    std::string_view text;
    WordKey key;
    CachedWord* entry;  // Null for a word that is too long to have a key.
  };
  std::array<Word, kPrefetchWordCount> words;
  // A hit copies all of an entry's ids, used or not, to here: cheaper than a loop or a size check.
  int32_t staged[kPrefetchWordCount * kMaxCachedIds];
  size_t staged_count = 0;
  const auto flush = [&] {
    ids.insert(ids.end(), staged, staged + std::exchange(staged_count, 0));
  };

  while (!text.empty()) {
    // Most entries miss the CPU's caches, so they are prefetched while the next words are split.
    size_t count = 0;
    for (; count < words.size() && !text.empty(); ++count) {
      const size_t size = get_word_size(text);
      Word& word = words[count] = {text.substr(0, size)};
      if (size <= WordKey::kMaxSize) {
        word.key = WordKey::from_text(text, size);
        word.entry = &cache[word.key.hash() >> (64 - kCacheBits)];
        __builtin_prefetch(word.entry);
      }
      text.remove_prefix(size);
    }

    for (const auto& [word, key, entry] : std::span(words).first(count)) {
      if (entry != nullptr && entry->key == key && entry->owner == serial_) [[likely]] {
        std::memcpy(staged + staged_count, entry->ids.data(), sizeof entry->ids);
        staged_count += entry->count;
        continue;
      }
      flush();
      const size_t start = ids.size();
      encode_word(word);
      if (entry != nullptr && ids.size() - start <= kMaxCachedIds) {
        *entry = {key, serial_, static_cast<uint32_t>(ids.size() - start)};
        std::copy(ids.begin() + start, ids.end(), entry->ids.begin());
      }
    }
    flush();
  }
}

}  // namespace tandem::tokenizer
