// Completions, pairs, stories and records of ids, and their packing.
#include <crc32c/crc32c.h>

#include <bit>
#include <set>

#include "tandem/data/objectives/story/stories.h"
#include "unit/data/segments.h"

namespace tandem::data {
namespace {

using ::testing::ElementsAre;
using testing::throws_user_error;
using ::testing::UnorderedElementsAre;

class Records : public ExampleTest {
 protected:
  Records() { set_objective(Objective::kCompletion); }

  PreparedData prepare_records(const std::vector<std::pair<std::string, std::string>>& records) {
    const bool is_pairs = options.objective == Objective::kPairs;
    std::string lines;
    for (const auto& [input, target] : records) {
      lines += std::format(R"({{"{}": "{}", "{}": "{}"}})", is_pairs ? "input" : "prompt", input,
                           is_pairs ? "target" : get_objective_name(options.objective), target) +
               "\n";
    }
    return prepare_file("a.jsonl", lines);
  }
};

TEST_F(Records, OnlyCompletionAndEosAreInTheLoss) {
  const PreparedSet set = prepare_records({{"abc", "de"}, {"", "f"}, {"g", " "}}).train;
  EXPECT_THAT(format_segments(set.dataset), UnorderedElementsAre("abcde>__de$", "$f>f$"));
  EXPECT_EQ(set.format_summary(),
            "1 file, 2 records, 5 targets, 1 sequence; dropped 1 empty record");
  EXPECT_EQ(set.dataset.get_examples_per_sequence(), 2);
}

TEST_F(Records, PromptIdsAreUnchangedAndCompletionGetsNoPrefixSpace) {
  // Starts each text with a space, and makes one token of "ab".
  tokenizer.encode = [](std::string_view text, Ids& ids) {
    ids.push_back(' ');
    for (const char c : text) {
      if (c == 'b' && ids.back() == 'a') {
        ids.back() = 'X';
      } else {
        ids.push_back(c);
      }
    }
  };
  EXPECT_THAT(format_segments(prepare_records({{"c", "d"}, {"a", "b"}}).train.dataset),
              UnorderedElementsAre(" cd>_d$", " a b>_ b$"));
}

TEST_F(Records, TooLongRecordsAreTruncatedOrDroppedAndCounted) {
  options.length = 4;
  const std::vector<std::pair<std::string, std::string>> records = {
      {"ab", "cd"}, {"ab", "cde"}, {"abcd", "e"}, {"abcde", "f"}};
  const PreparedSet truncated = prepare_records(records).train;
  EXPECT_THAT(format_segments(truncated.dataset),
              UnorderedElementsAre("abcd>_cd$", "abcd>_cde", "abcd>___e"));
  EXPECT_EQ(truncated.format_summary(),
            "1 file, 3 records, 7 targets, 3 sequences; truncated 2 overlong records; dropped 1 "
            "record with "
            "no target");
  EXPECT_THAT([&] { truncated.dataset.with_sequence_length(1); },
              throws_user_error("no example with a target"));

  options.overflow_policy = OverflowPolicy::kDrop;
  const PreparedSet dropped = prepare_records(records).train;
  EXPECT_EQ(dropped.format_summary(),
            "1 file, 1 record, 3 targets, 1 sequence; dropped 3 overlong records");
  const int64_t encoded = encoded_bytes;
  EXPECT_EQ(dropped.dataset.with_sequence_length(6).get_counts().record_count, 4);
  EXPECT_EQ(encoded_bytes, encoded);
  EXPECT_THAT([&] { prepare_records({{"abcde", "f"}}); }, throws_user_error("raise data.length"));
}

TEST_F(Records, PairsHaveEosOnBothSidesUnlessTargetIsTruncated) {
  set_objective(Objective::kPairs);
  options.length = 4;
  options.target_length = 3;
  options.decoder_start_token_id = '^';
  const PreparedSet set = prepare_records({{"abc", "de"}, {"abcd", "e"}, {"", "bcd"}}).train;
  EXPECT_THAT(format_segments(set.dataset),
              UnorderedElementsAre("abc$>^de>de$", "abc$>^e>e$", "$>^bc>bcd"));
  EXPECT_EQ(set.dataset.get_counts().truncated_count, 2);
}

TEST_F(Records, EachEpochHasEveryRecordOnceInDenselyPackedSequences) {
  options.decoder_start_token_id = '^';
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const RandomKey key(seed);
    const bool is_pairs = seed % 2 == 1;
    set_objective(is_pairs ? Objective::kPairs : Objective::kCompletion);
    options.length = 60 + key.uniform_int(0, 60);
    options.shuffle = seed < 6;
    std::vector<std::pair<std::string, std::string>> records;
    Strings expected;
    for (uint64_t i = 0; i < 1500; ++i) {
      const auto& [input, target] =
          records.emplace_back(make_random_letters(1 + (key / i).uniform_int(0, 30), key / i / 1),
                               make_random_letters(1 + (key / i).uniform_int(1, 20), key / i / 2));
      expected.push_back(is_pairs ? std::format("{0}$>^{1}>{1}$", input, target)
                                  : std::format("{0}{1}>{2}{1}$", input, target,
                                                std::string(input.size() - 1, '_')));
    }
    const Dataset set = prepare_records(records).train.dataset;
    Strings actual = format_segments(set, 1'000'000 * seed);
    if (options.shuffle) {
      EXPECT_NE(actual, format_segments(set, 1));
      std::ranges::sort(actual);
      std::ranges::sort(expected);
      size_t tokens = 0;
      for (const Segment& segment : read_epoch(set))
        tokens += (is_pairs ? segment.source : segment.inputs).size();
      EXPECT_GT(tokens, 0.95 * set.get_sequence_count() * set.length()) << seed;
    }
    ASSERT_EQ(actual, expected) << seed;
  }
}

TEST_F(Records, EqualLengthRecordsAreRepackedEachEpoch) {
  std::vector<std::pair<std::string, std::string>> records;
  for (char c = 'a'; c <= 'z'; ++c) records.emplace_back("?", std::string(1, c));
  const Dataset set = prepare_records(records).train.dataset;
  SequenceIterator iterator(set, RandomKey(), /*shuffle=*/true);
  std::set<Ids> sequences;
  for (int64_t i = 0; i < 2 * set.get_sequence_count(); ++i)
    sequences.insert(iterator.get_sequence(i).inputs);
  EXPECT_EQ(sequences.size(), 2 * set.get_sequence_count());
}

TEST_F(Records, HoldoutSplitsAtRecordBoundaries) {
  options.length = 200;
  options.holdout.reset();
  const std::string tail(100, 'z');
  EXPECT_THAT(
      format_segments(prepare_records({{"a", "b"}, {"e", tail}}).validation.at("holdout").dataset),
      ElementsAre("ab>b$"));
  EXPECT_TRUE(prepare_records({{"e", tail}}).validation.empty());

  options.version = kLegacyDataVersion;
  const PreparedData data = prepare_records({{"a", "b"}, {"c", "d"}, {"e", tail}});
  EXPECT_THAT(format_segments(data.train.dataset), UnorderedElementsAre("ab>b$", "cd>d$"));
  EXPECT_THAT(format_segments(data.validation.at("holdout").dataset),
              ElementsAre("e" + tail + ">" + tail + "$"));
  EXPECT_TRUE(prepare_records({{"e", tail}}).validation.empty());
}

TEST_F(Records, WrongObjectiveOrOptionIsReported) {
  EXPECT_THAT([&] { prepare_file("a.txt", "ab"); },
              throws_user_error("plain text, but data.objective is completion"));
  EXPECT_THAT([&] { prepare_file("b.jsonl", R"({"prompt": "a"})"); },
              throws_user_error("data.target_field"));
  options.target_field = "prompt";
  EXPECT_THAT(format_segments(prepare_file("b.jsonl", R"({"prompt": "a"})").train.dataset),
              ElementsAre("aa>a$"));
  set_objective(Objective::kCausal);
  EXPECT_THAT([&] { prepare_file("a.txt", "ab"); },
              throws_user_error("data.target_field has no effect"));
  options.target_field.reset();
  EXPECT_THAT([&] { prepare_file("c.jsonl", R"({"prompt": "a", "completion": "b"})"); },
              throws_user_error("set data.objective to completion"));
}

class IdRecords : public ExampleTest {
 protected:
  IdRecords() {
    set_objective(Objective::kCausal);
    options.length = 4;
    options.shuffle = false;
    options.format = Format::kTfRecord;
  }

  // Short records whose ids are the characters, with `$` for the EOS token and `#` for 300.
  PreparedData prepare_ids(const Strings& records) {
    const auto encode_field = [](int number, const std::string& bytes) {
      return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} +
             bytes;
    };
    const auto append_checksum = [](const std::string& bytes) {
      const uint32_t crc = std::rotr(crc32c::Crc32c(bytes), 15) + 0xa282ead8;
      return bytes + std::string(reinterpret_cast<const char*>(&crc), sizeof crc);
    };
    std::string file;
    for (const std::string& record : records) {
      std::string ids;
      for (const char c : record) {
        ids += c == '$' ? "\x80\x02" : c == '#' ? "\xAC\x02" : std::string(1, c);
      }
      const std::string example = encode_field(
          1, encode_field(1, encode_field(1, "text") +
                                 encode_field(2, encode_field(3, encode_field(1, ids)))));
      file += append_checksum(static_cast<char>(example.size()) + std::string(7, '\0')) +
              append_checksum(example);
    }
    return prepare_file("a.tfrecord", file);
  }
};

TEST_F(IdRecords, RecordOfLengthPlusOneIdsIsOneSequence) {
  options.isolate_documents = false;
  const Strings records = {"ab$cd", "$efg$", "hij$k"};
  const Dataset unisolated = prepare_ids(records).train.dataset;
  EXPECT_THAT(format_segments(unisolated), ElementsAre("ab$c>b$cd", "$efg>efg$", "hij$>ij$k"));
  options.isolate_documents = true;
  const Dataset isolated = prepare_ids(records).train.dataset;
  EXPECT_THAT(format_segments(isolated),
              ElementsAre("ab$>b$c", "c>d", "$>e", "efg>fg$", "hij$>ij$k"));
  ASSERT_EQ(isolated.get_sequence_count(), 3);
  for (const int64_t i : {0, 1, 2})
    EXPECT_EQ(isolated.get_sequence(i).targets, unisolated.get_sequence(i).targets);
}

TEST_F(IdRecords, LongRecordsAreSplitAndShortRecordsArePacked) {
  const PreparedSet set = prepare_ids({"abcdefg", "hi", "j", ""}).train;
  EXPECT_THAT(format_segments(set.dataset), ElementsAre("abcd>bcde", "ef>fg", "h>i"));
  EXPECT_EQ(
      set.format_summary(),
      "1 file, 2 records, 3 examples, 7 targets, 2 sequences; dropped 1 empty record, 1 record "
      "with no target");
}

TEST_F(IdRecords, RejectsOutOfVocabularyIdAndOtherObjectives) {
  EXPECT_THAT([&] { prepare_ids({"ab", "a#"}); }, throws_user_error("2: the id 300 is outside"));
  set_objective(Objective::kMasked);
  EXPECT_THAT([&] { prepare_ids({"ab"}); }, throws_user_error("only the causal objective"));
}

class Stories : public Records {
 protected:
  Stories() {
    set_objective(Objective::kStory);
    options.length = 2000;
    options.shuffle = false;
    options.story = StoryKind::kPlain;
    tokenizer.id_to_bytes = [original_id_to_bytes = tokenizer.id_to_bytes](int32_t id) {
      return id > kEosId ? std::string(1, "^[|]"[id - kEosId - 1]) : original_id_to_bytes(id);
    };
  }

  Strings format_stories(const Dataset& set) const {
    Strings result;
    for (const Segment& segment : read_epoch(set))
      result.push_back(decode_ids({segment.inputs.data(), 1}) + decode_ids(segment.targets));
    return result;
  }

  PreparedData open_directory(const std::string& name = "") {
    options.train = {directory.path() / name};
    return prepare_data(options, tokenizer);
  }
};

TEST_F(Stories, EachKindHasItsLayoutAndAllTokensAreInTheLoss) {
  const auto format_story = [&](StoryKind kind) {
    options.story = kind;
    return format_stories(
               prepare_records({{"P", R"(A red fox is here.\r\n\r\nIt ran.)"}}).train.dataset)
        .at(0);
  };
  EXPECT_EQ(format_story(StoryKind::kPlain), "^P$A red fox is here.\n\nIt ran.$");
  EXPECT_EQ(format_story(StoryKind::kOutlineFirst),
            "^P[red fox|ran]$A red fox is here.\n\nIt ran.$");
  EXPECT_EQ(format_story(StoryKind::kOutlineByParagraph),
            "^P[red fox]$A red fox is here.[ran]It ran.$");
  options.length = 5;
  EXPECT_EQ(format_story(StoryKind::kPlain), "^P$A r");
}

TEST_F(Stories, GenerationPromptMatchesTrainingPrefix) {
  const Outline outline = {{"a", "b"}, {"c"}, {"d", "e"}};
  const StoryPrompt by_paragraph =
      make_story_prompt("P", outline, StoryKind::kOutlineByParagraph, tokenizer);
  EXPECT_EQ(decode_ids(by_paragraph.ids), "^P[a|b]$");
  EXPECT_EQ(tokenizer.id_to_bytes(by_paragraph.trigger_token_id), "[");
  ASSERT_EQ(by_paragraph.forced_tokens.size(), 2);
  EXPECT_EQ(decode_ids(by_paragraph.forced_tokens[0]) + decode_ids(by_paragraph.forced_tokens[1]),
            "c]d|e]");
  const StoryPrompt first = make_story_prompt("P", outline, StoryKind::kOutlineFirst, tokenizer);
  EXPECT_EQ(decode_ids(first.ids), "^P[a|b|c|d|e]$");
  EXPECT_TRUE(first.forced_tokens.empty());
  set_objective(Objective::kCausal);
  EXPECT_THAT([&] { make_story_prompt("P", {}, StoryKind::kPlain, tokenizer); },
              throws_user_error("no token <|startoftext|>"));
}

TEST_F(Stories, WritingPromptsHasItsSplitsInFiles) {
  directory.write("train.wp_source", "[ WP ] One\r\n[ EU ] Two\r\n\r\n");
  directory.write("train.wp_target", "I do n't , he said\r\nEnd .");
  directory.write("valid.wp_source", "Three\n");
  directory.write("valid.wp_target", "`` Hi ''\n");
  options.holdout.reset();
  const PreparedData data = open_directory();
  EXPECT_THAT(format_stories(data.train.dataset),
              ElementsAre("^One$I don't, he said$", "^Two$End.$"));
  EXPECT_THAT(format_stories(data.validation.at("holdout").dataset), ElementsAre("^Three$\"Hi\"$"));
  for (const auto* name : {"valid", "valid.wp_target"}) {
    EXPECT_THAT(format_stories(open_directory(name).train.dataset), ElementsAre("^Three$\"Hi\"$"));
  }

  directory.write("train.wp_target", "One story\n");
  EXPECT_THAT([&] { open_directory(); }, throws_user_error("train.wp_source:2: "));
  std::filesystem::remove(directory.path() / "train.wp_target");
  EXPECT_THAT([&] { open_directory(); }, throws_user_error("train.wp_target is missing"));
  options.format = Format::kWikiPlots;
  EXPECT_THAT([&] { open_directory(); },
              throws_user_error("not a directory that contains `titles`"));
}

TEST_F(Stories, WikiPlotsIsSplitInOrderAfterBlankPairsAreDropped) {
  std::string titles = "\nNo plot\n", plots = "No title\n\n";
  for (int i = 0; i < 21; ++i) {
    titles += std::format("T{}\n", i);
    plots += "a<newline><newline>b\n";
  }
  directory.write("titles", titles);
  directory.write("plots_paragraph", plots);
  options.holdout.reset();
  const PreparedData data = open_directory();
  EXPECT_EQ(data.train.dataset.get_counts().record_count, 18);
  EXPECT_EQ(data.train.skip_counts.empty_documents, 2);
  EXPECT_THAT(format_stories(data.validation.at("holdout").dataset), ElementsAre("^T18$a\n\nb$"));
  EXPECT_THAT(format_stories(open_set(directory.path() / "test").dataset),
              ElementsAre("^T19$a\n\nb$", "^T20$a\n\nb$"));
}

TEST_F(Stories, PlainPlotsAreGroupedIntoParagraphs) {
  const std::string line(230, 'a'), pair = line + " " + line;
  directory.write("titles", "A\nB\n");
  directory.write("plots", std::format("x.\ny.\n<EOS>\n{0}\n{0}\n{0}\n{0}\nEnd.\n<EOS>\n", line));
  EXPECT_THAT(format_stories(open_directory().train.dataset), ElementsAre("^A$x. y.$"));
  EXPECT_THAT(format_stories(open_set(directory.path() / "test").dataset),
              ElementsAre(std::format("^B${0}\n\n{0} End.$", pair)));
}

}  // namespace
}  // namespace tandem::data
