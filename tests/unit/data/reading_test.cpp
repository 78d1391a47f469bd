// From paths and files to documents.
#include <omp.h>

#include "tandem/core/random.h"
#include "tandem/data/readers/objects.h"
#include "tandem/data/readers/text_reader.h"
#include "unit/data/fixture.h"

namespace tandem::data {
namespace {

using namespace std::string_view_literals;
using testing::throws_user_error;
using Reading = DataTest;

TEST_F(Reading, TextIsOneDocumentUnlessASeparatorSplitsIt) {
  EXPECT_EQ(read_text("a.txt", "one\n\ntwo\n"), "one\n\ntwo\n|");
  options.separator = "\n\n";
  const PreparedSet set = open_set("a.txt", "one\n\n\n\n \n\ntwo\n\n");
  EXPECT_EQ(decode_dataset(set.dataset), "one|two|");
  EXPECT_EQ(set.format_summary(),
            "1 file, 2 documents, 6 targets, 1 sequence; dropped 2 empty documents");
}

TEST_F(Reading, ByteOrderMarksLineEndingsAndBlankLinesChangeNoToken) {
  EXPECT_EQ(read_text("a.txt", "\uFEFFa\r\nb\rc\r"), "a\nb\nc\n|");
  EXPECT_EQ(read_text("A.JSONL", "\uFEFF{\"text\":\"a\\r\"}\r\n\r\n \r\n\uFEFF{\"text\":\"b\"}"),
            "a\r|b|");
}

TEST_F(Reading, DecodesAcrossBlockBoundaries) {
  options.separator = "\n€\n";
  options.length = 1 << 16;
  for (size_t distance_to_boundary = 0; distance_to_boundary < 14; ++distance_to_boundary) {
    const std::string prefix(TextReader::kBlockSize - distance_to_boundary, 'a');
    EXPECT_EQ(read_text("a.txt", prefix + "😀\r\n€\r\nb"), prefix + "😀|b|");
  }
}

TEST_F(Reading, LongAndShortDocumentsKeepTheirOrderOnAnyNumberOfThreads) {
  options.length = 1 << 16;
  std::string records, expected;
  for (uint64_t i = 0; i < 600; ++i) {
    std::string text = std::to_string(i);
    const uint64_t size = i == 300 ? 1'500'000 : RandomKey(1).uniform_int(i, 3000);
    while (text.size() < size) text += " é and more";
    records += R"({"text": ")" + text + "\"}\n";
    expected += text + '|';
  }
  for (const int thread_count : {1, 5}) {
    omp_set_num_threads(thread_count);
    tokenizer.fingerprint = std::to_string(thread_count);
    EXPECT_TRUE(read_text("a.jsonl", records) == expected);
  }
}

TEST_F(Reading, LargeDocumentIsEncodedInChunks) {
  tokenizer.encode = [](std::string_view text, std::vector<int32_t>& ids) {
    EXPECT_LT(text.size(), 1 << 20);
    ids.resize(ids.size() + text.size());
  };
  const std::string text = "a" + std::string(3 << 20, ' ');
  EXPECT_EQ(open_set("a.txt", text).dataset.get_target_count(), text.size());
  EXPECT_EQ(open_set("a.jsonl", R"({"text": ")" + text + "\"}").dataset.get_target_count(),
            text.size());
  EXPECT_THAT([&] { open_set("b.txt", std::string(17 << 20, 'a')); },
              throws_user_error("a single word"));
}

TEST_F(Reading, TheFieldAndTheFormatCanBeChosen) {
  options.field = "body";
  const auto records = "{\"text\":\"a\",\"body\":\"b\"}\n{\"body\":null}\n{\"body\":\"\"}\n";
  EXPECT_EQ(read_text("a.jsonl", records), "b|");
  EXPECT_EQ(open_set("a.jsonl", records).skip_counts.empty_documents, 2);
  options.format = Format::kJsonl;
  EXPECT_EQ(read_text("a.txt", records), "b|");
  options.format = Format::kText;
  EXPECT_EQ(read_text("a.json", "[1]"), "[1]|");
}

TEST_F(Reading, ALargeMapOfRecordsKeepsItsOrder) {
  constexpr int kRecords = 100'000;
  std::string text = "\uFEFF{\r\n";
  for (int i = kRecords - 1; i > 0; --i) text += std::format(R"("\u00e9{0}": {{"n": {0}}},)", i);
  const auto records =
      open_object_reader({directory.write("a.JSON", text + R"("": {"n": 0}})"), Format::kJsonl});
  for (int i = kRecords - 1; i >= 0; --i) ASSERT_EQ(records->next().value().at("n"), i);
  EXPECT_FALSE(records->next());
}

TEST_F(Reading, AcceptsJsonWrittenByPython) {
  EXPECT_EQ(
      read_text("a.jsonl", R"({"a": NaN, "b": {"text": 1}, "c": 123456789012345678901234567890, )"
                           R"("t\u0065xt": "\ud83d\ude00 \ud83d!"})"),
      "😀 \uFFFD!|");
}

TEST_F(Reading, InvalidRecordErrorHasFileAndLine) {
  for (const auto& [record, message] :
       {std::pair(R"({"text": "b")", R"(a.jsonl:3: `{"text": "b"` is not a valid JSON object)"),
        std::pair(R"({"text": "b", "id": [1})", "a.jsonl:3: "),
        std::pair(R"({"text": "b"}{"text": "c"})", "a.jsonl:3: "),
        std::pair(R"({"text": "b"},)", "a.jsonl:3: "),
        std::pair(R"({"text": "a "b" c"})", "a.jsonl:3: "),
        std::pair(R"({"text": nul})", "a.jsonl:3: "),
        std::pair("[]", "a.jsonl:3: `[]` is not a valid JSON object"),
        std::pair(R"({"id": 1, "body": ""})", "set data.field to one of its fields: id, body"),
        std::pair(R"({"text": [1]})", "a.jsonl:3: the field 'text' is [1]")}) {
    const std::string records = std::format("{{\"text\": \"a\"}}\n\n{}\n[\n", record);
    EXPECT_THAT([&] { open_set("a.jsonl", records); }, throws_user_error(message));
  }
}

TEST_F(Reading, OtherEncodingsAreReported) {
  const std::string latin = std::string(100'000, '\n') + "é\ncaf\xE9 noir";
  EXPECT_THAT([&] { open_set("a.txt", latin); },
              throws_user_error("a.txt:100002: the byte 0xE9 is not UTF-8"));
  EXPECT_THAT([&] { open_set("a.txt", "z\xE2\x82"); }, throws_user_error("a.txt:1: the byte 0xE2"));
  EXPECT_THAT([&] { open_set("a.txt", "\xFF\xFEz\0"sv); }, throws_user_error("is UTF-16"));
  EXPECT_THAT([&] { open_set("a.txt", "y\0z\0"sv); }, throws_user_error("binary or UTF-16"));
}

TEST_F(Reading, DataWithNoTargetsIsAnError) {
  EXPECT_THAT([&] { open_set("a.txt", ""); }, throws_user_error("nothing to predict"));
  EXPECT_THAT([&] { open_set("a.txt", " \n"); }, throws_user_error("nothing to predict"));
  EXPECT_THAT([&] { open_set("a.jsonl", R"({"text": ""})"); },
              throws_user_error("nothing to predict"));
}

TEST_F(Reading, GzipIsReadOrReportsMissingArrow) {
  // printf hello | gzip -n
  const auto gzip =
      "\x1F\x8B\x08\0\0\0\0\0\0\x03\xCB\x48\xCD\xC9\xC9\x07\0\x86\xA6\x10\x36\x05\0\0\0"sv;
#if TANDEM_ARROW
  EXPECT_EQ(read_text("a.txt.gz", gzip), "hello|");
  EXPECT_THAT([&] { open_set("a.txt.gz", gzip.substr(0, 20)); },
              throws_user_error("corrupt or truncated"));
#else
  EXPECT_THAT([&] { open_set("a.txt.gz", gzip); }, throws_user_error("TANDEM_ARROW"));
#endif
}

TEST_F(Reading, DirectoriesAndGlobsListFilesSortedByName) {
  for (const std::string name : {"c/2.txt", "c/1.md", "c/d/e/3.txt", "c/.git/4.txt", "c/[5].txt"}) {
    directory.write(name, std::filesystem::path(name).stem().string());
  }
  directory.write("c/image.png", "PNG\0"sv);
  const auto root = directory.path() / "c";
  std::filesystem::create_directory_symlink(root, root / "d/cycle");

  EXPECT_EQ(decode_dataset(open_set(root).dataset), "1|2|[5]|3|");
  EXPECT_EQ(open_set(root).skip_counts.skipped_files, 2);
  EXPECT_EQ(decode_dataset(open_set(root / "?.*").dataset), "1|2|");
  EXPECT_EQ(decode_dataset(open_set(root / "**/*.txt").dataset), "2|[5]|3|");
  EXPECT_EQ(decode_dataset(open_set(root / "[5].txt").dataset), "[5]|");

  const PreparedSet both = prepare_set({root / "2.txt", root}, "", options, tokenizer);
  EXPECT_EQ(decode_dataset(both.dataset), "2|1|[5]|3|");
  EXPECT_EQ(both.skip_counts.duplicate_files, 1);

  EXPECT_THAT([&] { open_set(root / "*.jsonl"); }, throws_user_error("matches no data file"));
  EXPECT_THAT([&] { open_set(root / "2.tx"); },
              throws_user_error("did you mean " + (root / "2.txt").string()));
}

}  // namespace
}  // namespace tandem::data
