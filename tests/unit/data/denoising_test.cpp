// Span corruption, prefix LM, masking, and the word and sentence boundaries that masking uses.
#include <numeric>
#include <set>

#include "tandem/data/objectives/segmentation.h"
#include "tandem/data/objectives/span_corruption.h"
#include "unit/data/segments.h"

namespace tandem::data {
namespace {

using ::testing::ElementsAre;
using testing::throws_user_error;

class Denoising : public ExampleTest {
 protected:
  PreparedData make_documents(const Strings& documents) {
    std::string lines;
    for (const std::string& text : documents) lines += std::format("{{\"text\": \"{}\"}}\n", text);
    return prepare_file("a.jsonl", lines);
  }

  static Strings make_random_documents(RandomKey key, int64_t max_length) {
    Strings documents;
    for (uint64_t i = 0; i < 12; ++i)
      documents.push_back(make_random_letters(2 + key.uniform_int(i, max_length), key / i));
    return documents;
  }

  static std::string concatenate(const Strings& parts) {
    std::string result;
    for (const std::string& part : parts) result += part;
    return result;
  }

  // Checks that the decoder's inputs are its targets shifted right by one, and removes both EOS
  // tokens.
  std::pair<Ids, Ids> unpack_pair(Segment segment) const {
    Ids shifted = {options.decoder_start_token_id};
    shifted.insert(shifted.end(), segment.targets.begin(), segment.targets.end() - 1);
    EXPECT_EQ(segment.inputs, shifted);
    for (Ids* ids : {&segment.source, &segment.targets}) {
      EXPECT_EQ(ids->back(), kEosId);
      ids->pop_back();
    }
    return {segment.source, segment.targets};
  }

  // Returns the text, with each sentinel replaced by its span.
  std::string reconstruct_text(const Segment& segment) const {
    const auto [source, target] = unpack_pair(segment);
    std::string text;
    auto next = target.begin();
    for (int span_count = 0, previous_id = kEosId; const int32_t id : source) {
      const bool follows_text = std::exchange(previous_id, id) < kEosId;
      if (id < kEosId) {
        text += static_cast<char>(id);
        continue;
      }
      EXPECT_TRUE(follows_text);
      EXPECT_EQ(tokenizer.id_to_bytes(id), std::format("<extra_id_{}>", span_count++));
      if (target.end() - next < 2 || next[0] != id || next[1] > kEosId) return "?";
      ++next;
      while (next != target.end() && *next < kEosId) text += static_cast<char>(*next++);
    }
    return next == target.end() ? text : "?";
  }
};

TEST_F(Denoising, SpanCorruptionHasT5sLengths) {
  set_objective(Objective::kSpanCorruption);
  for (const auto& [length, tokens, target] :
       {std::tuple(128, 141, 29), std::tuple(512, 568, 114)}) {
    options.length = length;
    EXPECT_EQ(find_max_span_corruption(options).token_count, tokens);
    const Dataset set =
        prepare_file("a.txt", make_random_letters(3 * tokens, RandomKey())).train.dataset;
    ASSERT_EQ(set.get_sequence_count(), 3);
    for (const PackedSequence& sequence :
         {set.get_sequence(2), make_random_sequence(options, 100, 0)}) {
      EXPECT_THAT(sequence.source_segment_lengths, ElementsAre(length));
      EXPECT_THAT(sequence.segment_lengths, ElementsAre(target));
    }
  }
  options.target_length = 113;
  EXPECT_THAT([&] { prepare_file("a.txt", "abc"); }, throws_user_error("needs 114"));
}

TEST_F(Denoising, SourceAndTargetReconstructTheText) {
  set_objective(Objective::kSpanCorruption);
  options.decoder_start_token_id = 7;
  options.shuffle = false;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const RandomKey key(seed);
    // The first would need over 100 sentinels.
    options.length = seed == 0 ? 4000 : 4 + key.uniform_int(100, 60);
    options.noise_density = seed < 5 ? 0.15 : 0.01 + 0.89 * key.uniform(101);
    options.span_length = seed < 5 ? 3 : 1 + 5 * key.uniform(102);
    options.isolate_documents = seed % 2 == 1;
    const Strings documents = make_random_documents(key, 3 * *options.length);
    const Dataset set = make_documents(documents).train.dataset;
    std::string text;
    std::set<size_t> ends;
    int64_t targets = 0;
    for (const Segment& segment : read_epoch(set, seed)) {
      const std::string chunk = reconstruct_text(segment);
      ends.insert((text += chunk).size());
      targets += std::ssize(segment.targets);
      const auto masked_count =
          std::ranges::count_if(segment.targets, [](int id) { return id < kEosId; });
      EXPECT_NEAR(masked_count, options.noise_density * chunk.size(), 1);
    }
    ASSERT_EQ(text, concatenate(documents)) << seed;
    EXPECT_EQ(set.get_target_count(), targets);
    for (size_t end = 0; const std::string& document : documents) {
      EXPECT_TRUE(ends.contains(end += document.size()) || !options.isolate_documents) << seed;
    }
  }
}

TEST_F(Denoising, SpanPositionsAreUniform) {
  set_objective(Objective::kSpanCorruption);
  options.noise_density = 0.4;
  options.span_length = 1.5;
  options.length = 16;
  // 3 of 7 tokens in 2 spans: 3 partitions of the unmasked tokens, and 2 of the masked tokens.
  SequenceIterator iterator(prepare_file("a.txt", "abcdefg").train.dataset, RandomKey(),
                            /*shuffle=*/true);
  std::map<Ids, int> counts;
  for (int64_t i = 0; i < 3000; ++i) ++counts[iterator.get_sequence(i).targets];
  ASSERT_EQ(counts.size(), 6);
  for (const auto& [target, count] : counts) EXPECT_NEAR(count, 500, 80);  // 4 sigma
}

TEST_F(Denoising, PrefixAndTargetConcatenateToTheText) {
  set_objective(Objective::kPrefix);
  options.shuffle = false;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const RandomKey key(seed);
    options.length = 4 + key.uniform_int(100, 40);
    options.target_length = 2 + key.uniform_int(101, 40);
    const Strings documents = make_random_documents(key, 100);
    std::string text;
    for (const Segment& segment : read_epoch(make_documents(documents).train.dataset, seed)) {
      const auto [source, target] = unpack_pair(segment);
      EXPECT_FALSE(source.empty() || target.empty());
      text += decode_ids(source) + decode_ids(target);
    }
    ASSERT_EQ(text, concatenate(documents)) << seed;
  }

  options.length = 8;
  options.target_length = 4;
  const PreparedSet set = make_documents({"abcdef", "x"}).train;
  std::set<std::string> targets;
  for (int64_t i = 0; i < 40; ++i)
    targets.insert(decode_ids(read_epoch(set.dataset, i).at(0).targets));
  EXPECT_THAT(targets, ElementsAre("def$", "ef$", "f$"));
  EXPECT_EQ(set.format_summary(),
            "1 file, 2 documents, 1 example, about 3 targets, 1 sequence; dropped 1 document with "
            "no target");
}

TEST_F(Denoising, NoiseVariesPerEpochAndIsFixedForValidation) {
  options.length = 64;
  std::string text;
  for (uint64_t i = 0; i < 300; ++i)
    text += make_random_letters(3, RandomKey(i)) + (i % 5 == 4 ? ". " : " ");
  for (const Objective objective :
       {Objective::kSpanCorruption, Objective::kPrefix, Objective::kMasked}) {
    set_objective(objective);
    options.holdout = 0.3;
    const auto to_set = [](std::vector<Segment> segments) {
      return std::set(segments.begin(), segments.end());
    };
    const auto get_validation_segments = [&] {
      const EvalSubset subset(prepare_file("a.txt", text).validation.at("holdout").dataset);
      std::set<Segment> segments;
      for (int64_t i = 0; i < subset.size(); ++i)
        segments.merge(to_set(split_segments(subset.get_sequence(i))));
      return segments;
    };
    options.shuffle = false;
    const auto unshuffled = get_validation_segments();
    options.shuffle = true;
    EXPECT_EQ(get_validation_segments(), unshuffled);
    const Dataset set = prepare_file("a.txt", text).train.dataset;
    EXPECT_EQ(read_epoch(set, 5), read_epoch(set, 5));
    EXPECT_NE(to_set(read_epoch(set, 5)), to_set(read_epoch(set, 6)));
    EXPECT_NE(to_set(read_epoch(set, 5)), to_set(read_epoch(set, 5, /*seed=*/1)));
  }
}

class Masking : public Denoising {
 protected:
  static constexpr int32_t kClsId = kEosId + 1, kSepId = kEosId + 2, kMaskId = kEosId + 3;

  Masking() {
    set_objective(Objective::kMasked);
    options.shuffle = false;
  }

  struct Half {
    std::string text;
    std::vector<bool> loss_mask;
  };

  // Returns the halves in the text's order, and checks the special tokens and token types.
  static std::vector<Half> split_halves(const Segment& segment) {
    EXPECT_EQ(std::tuple(segment.inputs[0], segment.targets[0], segment.types[0]),
              std::tuple(kClsId, kIgnoreIndex, 0));
    std::vector<Half> halves(1);
    for (size_t i = 1; i < segment.inputs.size(); ++i) {
      EXPECT_EQ(segment.types[i], halves.size() - 1);
      const bool is_target = segment.targets[i] != kIgnoreIndex;
      const int32_t id = is_target ? segment.targets[i] : segment.inputs[i];
      EXPECT_TRUE(id < kEosId || (id == kSepId && !is_target));
      if (id == kSepId) {
        halves.emplace_back();
      } else {
        halves.back().text += static_cast<char>(id);
        halves.back().loss_mask.push_back(is_target);
      }
    }
    EXPECT_EQ(halves.back().text, "");
    halves.pop_back();
    EXPECT_EQ(halves.size(), segment.label == kIgnoreIndex ? 1 : 2);
    if (segment.label == 1) std::ranges::reverse(halves);
    return halves;
  }
};

TEST_F(Masking, LargeDocumentIsSplitAtSentencesWithWholeWordMasking) {
  const Strings words = {" আমি", " বাংলায়", " গান", " গাই", " ক্ষুদ্র", " a", " كِتَاب"};
  const RandomKey key(1);
  std::string text;
  for (uint64_t i = 0; i < 8000; ++i)
    text += words[key.uniform_int(i, 7)] + (i % 4 == 3 ? "।" : "");
  options.length = 512;
  const Dataset set = prepare_file("a.txt", text).train.dataset;

  std::string decoded;
  double swapped = 0, masked = 0, kept = 0, targets = 0;
  const auto segments = read_epoch(set);
  for (const Segment& segment : segments) {
    int64_t size = 0, target_count = 0;
    for (const auto& [half, loss_mask] : split_halves(segment)) {
      decoded += half;
      ASSERT_TRUE(half.ends_with("।"));
      for (size_t i = 1; i < half.size(); ++i) {
        const bool starts_word = half[i] == ' ' || half.substr(i).starts_with("।");
        ASSERT_TRUE(starts_word || loss_mask[i] == loss_mask[i - 1]);
      }
      size += std::ssize(half);
      target_count += std::ranges::count(loss_mask, true);
    }
    EXPECT_LE(target_count, 0.15 * size + 0.5);
    swapped += segment.label == 1;
    targets += target_count;
    for (size_t i = 0; i < segment.inputs.size(); ++i) {
      masked += segment.inputs[i] == kMaskId;
      kept += segment.inputs[i] == segment.targets[i];
    }
  }
  EXPECT_TRUE(decoded == text);
  EXPECT_GT(text.size(), 0.92 * 512 * set.get_sequence_count());
  EXPECT_NEAR(targets / text.size(), 0.15, 0.003);
  EXPECT_NEAR(masked / targets, 0.8, 0.015);
  EXPECT_NEAR(kept / targets, 0.1, 0.015);
  EXPECT_NEAR(swapped / segments.size(), 0.5, 0.13);
}

TEST_F(Masking, NoTextIsLostAtAnyLengthAndEveryExampleHasATarget) {
  const Strings parts = {" ", " ", ". ", "\\n", "word", "x", "é", "漢", "。", "ไม่", "👩‍🔬"};
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const RandomKey key(seed);
    options.length = 4 + key.uniform_int(100, 100);
    options.sentence_order = seed % 3 > 0;
    Strings documents(5, "a");
    for (uint64_t i = 0; i < 300; ++i)
      documents[(key / i).uniform_int(0, 4)] += parts[key.uniform_int(i, 11)];
    std::string text;
    for (const Segment& segment : read_epoch(make_documents(documents).train.dataset)) {
      EXPECT_TRUE(options.sentence_order || segment.label == kIgnoreIndex);
      EXPECT_GE(std::ranges::max(segment.targets), 0);
      for (const Half& half : split_halves(segment)) {
        for (const char c : half.text) text += c == '\n' ? "\\n" : std::string(1, c);
      }
    }
    ASSERT_EQ(text, concatenate(documents)) << seed;
  }
}

TEST_F(Masking, MaskBudgetFollowsExampleLength) {
  options.length = 512;
  const Dataset set = make_documents(Strings(30, "一二三。四五六。七八九十。")).train.dataset;
  EXPECT_EQ(set.get_sequence_count(), 3);
  for (const Segment& segment : read_epoch(set)) {
    EXPECT_EQ(std::ranges::count_if(segment.targets, [](int id) { return id >= 0; }), 6);
  }
}

// `/` separates the tokens; with none, each byte is a token. In the result, `|` marks a word
// boundary and `#` a sentence boundary.
std::string mark_boundaries(std::string_view text) {
  Strings tokens = {""};
  const bool is_byte_level = !text.contains('/');
  for (const char c : text) {
    if (c != '/') tokens.back() += c;
    if (c == '/' || is_byte_level) tokens.emplace_back();
  }
  Ids ids(tokens.size());
  std::ranges::iota(ids, 0);
  const std::vector<Boundary> boundaries = find_boundaries(ids, tokens);
  std::string annotated = tokens[0];
  for (size_t i = 1; i < tokens.size(); ++i) {
    annotated += (boundaries[i] == Boundary::kNone   ? ""
                  : boundaries[i] == Boundary::kWord ? "|"
                                                     : "#") +
                 tokens[i];
  }
  return annotated;
}

TEST(Segmentation, FindsBoundariesInByteTokensOfAnyScript) {
  for (const std::string_view expected : {
           "Don't| pay| 3.14|,| e|.|g|.| now|.# he| said|:| \"|No|!|\"# It|?|!|\n|\n#end",
           "\n|a| | b|.|com",
           "আমি| বাংলায়| গান| গাই|।# র‍্যাব",
           "এল|৷#সে| ১২৩",
           "यह| क्षत्रिय| है| ।# हाँ",
           "هَلْ| أَنْتَ| هُنَا|؟# نَعَمْ|،| می‌خواهم|۔# לא",
           "我|爱|你|。#他|说|：|“|好|！|”#是|吗|?#对",
           "東|京|で|コーヒー|を|飲|む|。#は|い",
           "ผ|ม|ไม่|กิ|น|น้ำ# เขา|มา",
           "안녕| 하세요|.# 네",
           "cafe\u0301s| 👩‍🔬|🇧🇩|🇹🇭",
       }) {
    std::string text(expected);
    std::erase_if(text, [](char c) { return c == '|' || c == '#'; });
    EXPECT_EQ(mark_boundaries(text), expected);
  }
}

TEST(Segmentation, BoundariesAreOnlyBetweenTokens) {
  EXPECT_EQ(mark_boundaries(" un/believ/able/ news/./\n/\n/So/ /ok"),
            " unbelievable| news|.|\n|\n#So| ok");
  EXPECT_EQ(mark_boundaries(" বাং/লা/য়/ গা/ন/।/ আম/ি"), " বাংলায়| গান|।# আমি");
  EXPECT_EQ(mark_boundaries("北京/大学/。他/说"), "北京|大学|。他|说");
  EXPECT_EQ(mark_boundaries("中/\xE6\x96/\x87\xE5/\xAD\x97/。/好"), "中|文字|。#好");
  EXPECT_EQ(mark_boundaries("ภาษา/ไท/ย/ก/ิน"), "ภาษา|ไท|ย|กิน");
}

}  // namespace
}  // namespace tandem::data
