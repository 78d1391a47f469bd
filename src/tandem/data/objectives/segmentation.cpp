#include "tandem/data/objectives/segmentation.h"

#include <algorithm>

#include "tandem/data/unicode.h"

namespace tandem::data {
namespace {

enum class CharacterClass : uint8_t {
  kOther,
  kSpace,
  kLineEnd,
  kLetter,
  kDigit,
  kKatakana,
  // Of a script that puts no spaces between words. In Thai and Lao a space ends a sentence.
  kUnspaced,
  kThai,
  // Sentence terminators. ASCII terminators end a sentence only before a space, since they also
  // occur in numbers and names.
  kTerminator,
  kAsciiTerminator,
};

CharacterClass classify_character(char32_t code_point) {
  const auto is_in_range = [code_point](char32_t first, char32_t last) {
    return code_point >= first && code_point <= last;
  };
  if (is_space(code_point))
    return is_one_of(code_point, U"\n\r\u2028\u2029") ? CharacterClass::kLineEnd
                                                      : CharacterClass::kSpace;
  // Bengali is often typed with U+09F7, which looks like the danda.
  if (!is_word_character(code_point) || code_point == U'৷') {
    if (code_point < 0x80)
      return is_one_of(code_point, U".!?") ? CharacterClass::kAsciiTerminator
                                           : CharacterClass::kOther;
    return is_one_of(code_point, U"։؞؟۔܀܁܂߹।॥৷།၊။።፧፨᙮។៕᠃᠉᱾᱿‼‽⁇⁈⁉。꓿꘎꘏꧈꧉꯫﹒﹖﹗！．？｡")
               ? CharacterClass::kTerminator
               : CharacterClass::kOther;
  }
  if (get_category(code_point) == UTF8PROC_CATEGORY_ND) return CharacterClass::kDigit;
  if (code_point < 0x0E00) return CharacterClass::kLetter;
  if (is_in_range(0x0E00, 0x0EFF)) return CharacterClass::kThai;
  if (is_in_range(0x30A0, 0x30FF) || is_in_range(0x31F0, 0x31FF) || is_in_range(0xFF66, 0xFF9F))
    return CharacterClass::kKatakana;
  // Myanmar, Khmer, the Tai scripts, Hiragana and Bopomofo, and then Han and Yi.
  const bool is_unspaced = is_in_range(0x1000, 0x109F) || is_in_range(0x1780, 0x17FF) ||
                           is_in_range(0x1950, 0x1AAF) || is_in_range(0x3000, 0x312F) ||
                           is_in_range(0x3400, 0xA4CF) || is_in_range(0xF900, 0xFAFF) ||
                           is_in_range(0x20000, 0x3FFFF);
  return is_unspaced ? CharacterClass::kUnspaced : CharacterClass::kLetter;
}

// A grapheme cluster: a base character and its combining marks.
struct GraphemeCluster {
  size_t offset;
  char32_t code_point;
  CharacterClass character_class;
};

// Whether `code_point` continues the current cluster although Unicode's grapheme rules start a new
// one. No word starts at a spacing mark, at a direction mark, or between a Thai or Lao consonant
// and its leading or trailing vowel.
bool extends_cluster(char32_t previous, char32_t code_point) {
  const utf8proc_category_t category = get_category(code_point);
  return category == UTF8PROC_CATEGORY_MC ||
         (category == UTF8PROC_CATEGORY_CF && code_point != 0x200B) ||
         is_one_of(previous, U"เแโใไເແໂໃໄ") || is_one_of(code_point, U"ะาๅະາ");
}

std::vector<GraphemeCluster> find_clusters(std::string_view text) {
  std::vector<GraphemeCluster> clusters;
  clusters.reserve(text.size());
  utf8proc_int32_t state = 0;
  char32_t previous = '\n';
  for (std::string_view rest = text; !rest.empty();) {
    const size_t offset = text.size() - rest.size();
    const char32_t code_point = pop_code_point(rest);
    if ((previous | code_point) < 0x80) {
      state = 0;
      clusters.push_back({offset, code_point, classify_character(code_point)});
    } else if (utf8proc_grapheme_break_stateful(static_cast<utf8proc_int32_t>(previous),
                                                static_cast<utf8proc_int32_t>(code_point),
                                                &state) &&
               (is_space(previous) || is_space(code_point) ||
                !extends_cluster(previous, code_point))) {
      clusters.push_back({offset, code_point, classify_character(code_point)});
    }
    previous = code_point;
  }
  return clusters;
}

class BoundaryRules {
 public:
  explicit BoundaryRules(std::span<const GraphemeCluster> clusters) : clusters_(clusters) {}

  // A space belongs to the word after it, as it does in a tokenizer's tokens.
  bool starts_word(int64_t i) const {
    if (is_whitespace(i)) return true;
    if (get_class(i - 1) == CharacterClass::kSpace) return false;
    if (is_alphanumeric(i - 1) && is_alphanumeric(i)) return false;
    if (get_class(i - 1) == CharacterClass::kKatakana && get_class(i) == CharacterClass::kKatakana)
      return false;
    return !is_word_joiner(i) && !is_word_joiner(i - 1);
  }

  // Whether cluster `i` is the first non-whitespace cluster after the end of a sentence.
  bool starts_sentence(int64_t i) const {
    if (is_whitespace(i)) return false;
    const int64_t whitespace_start = find_whitespace_start(i);
    if (whitespace_start == 0) return false;
    for (int64_t j = whitespace_start; j < i; ++j) {
      if (get_class(j) == CharacterClass::kLineEnd) return true;
    }
    if (whitespace_start < i && get_class(whitespace_start - 1) == CharacterClass::kThai &&
        get_class(i) == CharacterClass::kThai)
      return true;
    if (get_class(i) == CharacterClass::kTerminator ||
        get_class(i) == CharacterClass::kAsciiTerminator ||
        is_one_of(get_code_point(i), U",;:、，") ||
        (whitespace_start == i && is_closing_punctuation(get_code_point(i)))) {
      return false;
    }
    int64_t terminator_index = whitespace_start - 1;
    while (is_closing_punctuation(get_code_point(terminator_index))) --terminator_index;
    if (get_class(terminator_index) != CharacterClass::kAsciiTerminator)
      return get_class(terminator_index) == CharacterClass::kTerminator;
    if (whitespace_start == i)
      return get_class(i) == CharacterClass::kUnspaced && get_code_point(terminator_index) != '.';
    // Letter case is not used to detect a sentence start, since the tokenizer may lowercase the
    // text.
    const bool is_initial = get_code_point(terminator_index) == '.' &&
                            has_case(terminator_index - 1) &&
                            follows_no_letter(terminator_index - 1);
    return !is_initial;
  }

  // Returns the index at which the whitespace run before cluster `i` starts.
  int64_t find_whitespace_start(int64_t i) const {
    while (is_whitespace(i - 1)) --i;
    return i;
  }

 private:
  bool exists(int64_t i) const { return i >= 0 && i < std::ssize(clusters_); }
  CharacterClass get_class(int64_t i) const {
    return exists(i) ? clusters_[i].character_class : CharacterClass::kOther;
  }
  char32_t get_code_point(int64_t i) const { return exists(i) ? clusters_[i].code_point : 0; }

  bool is_whitespace(int64_t i) const {
    return get_class(i) == CharacterClass::kSpace || get_class(i) == CharacterClass::kLineEnd;
  }
  bool is_alphanumeric(int64_t i) const {
    return get_class(i) == CharacterClass::kLetter || get_class(i) == CharacterClass::kDigit;
  }
  bool has_case(int64_t i) const {
    const utf8proc_category_t category = get_category(get_code_point(i));
    return category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LL;
  }
  bool follows_no_letter(int64_t i) const {
    return !is_alphanumeric(i - 1) && !is_word_joiner(i - 1);
  }

  // Whether cluster `i` is punctuation inside a word or number, as in "don't" and "3.14".
  bool is_word_joiner(int64_t i) const {
    const auto is_between = [&](CharacterClass neighbor_class) {
      return get_class(i - 1) == neighbor_class && get_class(i + 1) == neighbor_class;
    };
    return (is_between(CharacterClass::kLetter) && is_one_of(get_code_point(i), U"'’·״")) ||
           (is_between(CharacterClass::kDigit) && is_one_of(get_code_point(i), U".,٫٬"));
  }

  std::span<const GraphemeCluster> clusters_;
};

}  // namespace

std::vector<Boundary> find_boundaries(std::span<const int32_t> ids,
                                      std::span<const std::string> token_strings) {
  std::string text;
  std::vector<size_t> offsets;
  offsets.reserve(ids.size());
  for (const int32_t id : ids) {
    offsets.push_back(text.size());
    text += token_strings[id];
  }
  const std::vector<GraphemeCluster> clusters = find_clusters(text);
  const BoundaryRules rules(clusters);

  std::vector<Boundary> boundaries(ids.size(), Boundary::kNone);
  // The last token that starts a word, and its cluster.
  size_t token_index = 0, word_token = 0;
  int64_t word_cluster = -1;
  for (int64_t i = 0; i < std::ssize(clusters); ++i) {
    while (token_index < ids.size() && offsets[token_index] < clusters[i].offset) ++token_index;
    if (token_index < ids.size() && offsets[token_index] == clusters[i].offset &&
        rules.starts_word(i)) {
      boundaries[word_token = token_index] = Boundary::kWord;
      word_cluster = i;
    }
    // A token that spans the end of one sentence and the start of the next produces no boundary.
    if (rules.starts_sentence(i) && word_cluster >= rules.find_whitespace_start(i)) {
      boundaries[word_token] = Boundary::kSentence;
    }
  }
  return boundaries;
}

}  // namespace tandem::data
