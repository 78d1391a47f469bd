// Properties and errors. tests/parity/test_tokenizer.py compares the ids with Hugging Face's.
#include "tandem/tokenizer/tokenizer.h"

#include <nlohmann/json.hpp>
#include <thread>

#include "support/files.h"
#include "tandem/core/random.h"

namespace tandem::tokenizer {
namespace {

using nlohmann::json;
using ::testing::ElementsAre;
using testing::throws_user_error;
using Ids = std::vector<int32_t>;

Ids encode(const Tokenizer& tokenizer, std::string_view text,
           SpecialText special = SpecialText::kPlain) {
  Ids ids;
  tokenizer.encode(text, special, ids);
  return ids;
}

std::string make_random_text(RandomKey key, uint64_t part_count) {
  static const std::vector<std::string> kParts = {"a", "a", "b", "s",  "re",
                                                  "'", " ", " ", "\n", "\u00A0",
                                                  "1", ".", "é", "世", "<|endoftext|>"};
  std::string text;
  for (uint64_t i = 0; i < part_count; ++i) text += kParts[key.uniform_int(i, kParts.size())];
  return text;
}

// The bytes and the EOS token, then one token per merge starting at id 257.
class TokenizerTest : public ::testing::Test {
 protected:
  TokenizerTest() {
    load_tokenizer("bytes")->save(directory.path());
    file = io::read_json(directory.path() / "tokenizer.json");
    for (std::string merge : {"a a", "a b", "aa aa", "Ġ a", "' s", "Ġ Ġ", "r e", "' re", ". '"}) {
      file["model"]["merges"].push_back(merge);
      std::erase(merge, ' ');
      const size_t id = file["model"]["vocab"].size();
      file["model"]["vocab"][merge] = id;
    }
  }

  std::unique_ptr<Tokenizer> load() const {
    return load_tokenizer(directory.write("alone.json", file.dump()));
  }

  void add_token(const std::string& content, json settings) {
    settings["id"] = 265 + file["added_tokens"].size();
    settings["content"] = content;
    file["added_tokens"].push_back(settings);
  }

  testing::TempDirectory directory;
  json file;
};

TEST(Bytes, IdsAreTheBytes) {
  const auto bytes = load_tokenizer("bytes");
  EXPECT_THAT(encode(*bytes, std::string_view("a\0é", 4)), ElementsAre('a', 0, 0xC3, 0xA9));
  EXPECT_THAT(encode(*bytes, "a<|endoftext|>", SpecialText::kToken), ElementsAre('a', 256));
  EXPECT_EQ(bytes->size(), 257);
  EXPECT_EQ(bytes->eos_token_id(), 256);
  EXPECT_EQ(bytes->decode(Ids{'a', 257, -1, 'b'}), "ab");
}

TEST_F(TokenizerTest, MergesByRankThenFromTheLeft) {
  EXPECT_THAT(encode(*load(), "aab aaaaab"), ElementsAre(257, 'b', ' ', 259, 258));
}

TEST_F(TokenizerTest, PlainTextRoundTripsWithoutSpecialTokenIds) {
  const auto tokenizer = load();
  const std::string text = make_random_text(RandomKey(1), 5000);
  const Ids ids = encode(*tokenizer, text);
  EXPECT_EQ(std::ranges::count(ids, 256), 0);
  EXPECT_EQ(tokenizer->decode(ids), text);
  EXPECT_EQ(tokenizer->decode(encode(*tokenizer, text, SpecialText::kToken)), text);
}

TEST_F(TokenizerTest, EncodesAWordOfAMegabyte) {
  EXPECT_EQ(encode(*load(), std::string(1 << 20, 'a')), Ids(1 << 18, 259));
}

TEST_F(TokenizerTest, WordCachesAreIsolatedPerTokenizerAndThread) {
  const auto bpe = load(), bytes = load_tokenizer("bytes");
  const auto check = [&] {
    for (int i = 0; i < 1000; ++i) {
      ASSERT_THAT(encode(*bpe, "ab"), ElementsAre(258));
      ASSERT_THAT(encode(*bytes, "ab"), ElementsAre('a', 'b'));
    }
  };
  const std::jthread other(check);
  check();
}

TEST_F(TokenizerTest, SplittingAtABoundaryChangesNoId) {
  std::vector<std::unique_ptr<Tokenizer>> tokenizers;
  tokenizers.push_back(load_tokenizer("bytes"));
  tokenizers.push_back(load());
  add_token("a 1", {{"special", false}});
  add_token("b.", {{"special", true}, {"rstrip", true}});
  add_token("世", {{"special", false}, {"lstrip", true}});
  tokenizers.push_back(load());
  file["pre_tokenizer"]["add_prefix_space"] = true;
  tokenizers.push_back(load());
  file["model"]["merges"] = json::array();
  tokenizers.push_back(load());

  for (const auto& tokenizer : tokenizers) {
    int split_count = 0;
    for (uint64_t seed = 0; seed < 1000; ++seed) {
      const std::string start = make_random_text(RandomKey(seed), 20);
      const std::string text = start + make_random_text(RandomKey(seed) / "more", 3);
      const size_t boundary = tokenizer->find_last_boundary(start);
      split_count += boundary > 0;
      for (const auto special : {SpecialText::kPlain, SpecialText::kToken}) {
        Ids ids = encode(*tokenizer, text.substr(0, boundary), special);
        tokenizer->encode(text.substr(boundary), special, ids);
        ASSERT_EQ(ids, encode(*tokenizer, text, special)) << text << " at " << boundary;
      }
    }
    EXPECT_GT(split_count, 500);
  }
}

TEST_F(TokenizerTest, AddedSpecialTokensGetTheNextIdsAndAreSaved) {
  const auto tokenizer = load();
  const std::string before = tokenizer->compute_fingerprint();
  tokenizer->add_special_tokens({"<x>", "<|endoftext|>", "<y>", "<x>"});
  EXPECT_EQ(tokenizer->size(), 268);
  EXPECT_NE(tokenizer->compute_fingerprint(), before);
  EXPECT_THAT([&] { tokenizer->add_special_tokens({""}); }, throws_user_error("not empty"));

  tokenizer->save(directory.path() / "saved");
  const auto loaded = load_tokenizer(directory.path() / "saved");
  EXPECT_EQ(loaded->compute_fingerprint(), tokenizer->compute_fingerprint());
  EXPECT_THAT(encode(*loaded, "<y><x>", SpecialText::kToken), ElementsAre(267, 266));
}

TEST_F(TokenizerTest, VocabularyAndMergesWithBomAndCrlfLoadTheSameTokenizer) {
  std::string merges = "\uFEFF#version: 0.2\r\n";
  for (const json& merge : file["model"]["merges"]) merges += merge.get<std::string>() + "\r\n";
  directory.write("pair/vocab.json", "\uFEFF" + file["model"]["vocab"].dump());
  const io::Path path = directory.write("pair/merges.txt", merges + "\r\n");
  EXPECT_EQ(load_tokenizer(path)->compute_fingerprint(), load()->compute_fingerprint());
  EXPECT_EQ(load_tokenizer(path.parent_path())->eos_token_id(), 256);
}

TEST_F(TokenizerTest, RejectsUnimplementedSettingsByName) {
  const json valid_file = file;
  const std::vector<std::tuple<std::string, json, std::string>> cases = {
      {"/normalizer", {{"type", "Nmt"}}, "is not implemented"},
      {"/pre_tokenizer", {{"type", "Metaspace"}}, "pre_tokenizer is"},
      {"/pre_tokenizer/use_regex", false, "use_regex"},
      {"/post_processor", {{"type", "RobertaProcessing"}}, "post_processor is"},
      {"/decoder", {{"type", "WordPiece"}}, "decoder is"},
      {"/model/type", "WordPiece", "model.type is"},
      {"/model/dropout", 0.1, "model.dropout is"},
      {"/model/byte_fallback", true, "pre_tokenizer is"},
      {"/model/end_of_word_suffix", "</w>", "model.end_of_word_suffix is"},
      {"/model/from_the_future", 1, "model.from_the_future is"},
      {"/added_tokens/0/single_word", true, "single_word is"},
      {"/added_tokens/0/id", 300, "has id 300"},
      {"/model/vocab/a", int64_t{1} << 40, "ids must be from 0"},
      {"/model/vocab/a", 0, "both have id 0"},
      {"/model/merges/0", "q q", "needs the token 'qq'"},
      {"/model/merges", 3, "is not a tokenizer file"},
      {"/added_tokens", "x", "is not a tokenizer file"}};
  for (const auto& [pointer, value, message] : cases) {
    file = valid_file;
    file[json::json_pointer(pointer)] = value;
    EXPECT_THAT([&] { load(); }, throws_user_error(message)) << pointer;
  }
  directory.write("tokenizer_config.json", R"({"add_eos_token": true})");
  EXPECT_THAT([&] { load_tokenizer(directory.path()); },
              throws_user_error("add_eos_token is true"));
}

TEST_F(TokenizerTest, ReportsMissingTokensAndFiles) {
  file["model"]["vocab"].erase("z");
  file["model"]["vocab"].erase("<|endoftext|>");
  file["added_tokens"].clear();
  const auto tokenizer = load();
  EXPECT_THAT([&] { encode(*tokenizer, "az"); }, throws_user_error("the byte 0x7A"));
  EXPECT_THAT([&] { tokenizer->eos_token_id(); }, throws_user_error("no EOS token"));
  EXPECT_THAT([&] { load_tokenizer(directory.path() / "no.json"); },
              throws_user_error("does not exist"));
  const io::Path empty = directory.write("empty/README", "").parent_path();
  EXPECT_THAT([&] { load_tokenizer(empty); },
              throws_user_error("contains no tokenizer.json, vocab.json"));
}

}  // namespace
}  // namespace tandem::tokenizer
