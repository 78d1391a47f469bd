// Packing, shuffling and the held-out split.
#include <numeric>
#include <set>

#include "tandem/data/sampling/permutation.h"
#include "tandem/data/sampling/sequence_iterator.h"
#include "unit/data/fixture.h"

namespace tandem::data {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;

// Each byte becomes a unique token: kFirstTokenId, kFirstTokenId + 1, and so on.
class SequencePacking : public DataTest {
 protected:
  static constexpr int32_t kFirstTokenId = 1000;

  SequencePacking() { options.holdout = 0; }

  PreparedData prepare_documents(const std::vector<int64_t>& document_sizes,
                                 int32_t tokens_per_byte = 1) {
    std::string text;
    for (const int64_t size : document_sizes) text += std::string(size, 'a') + '|';
    options.separator = "|";
    options.train = {directory.write("a.txt", text)};
    tokenizer.vocab_size = 1 << 30;
    tokenizer.encode = [next = kFirstTokenId, tokens_per_byte](std::string_view part,
                                                               Ids& ids) mutable {
      ids.resize(ids.size() + part.size() * tokens_per_byte);
      const int32_t count = part.size() * tokens_per_byte;
      std::iota(ids.end() - count, ids.end(), std::exchange(next, next + count));
    };
    return prepare_data(options, tokenizer);
  }

  static std::vector<PackedSequence> read_epoch(const Dataset& dataset, int64_t index = 0,
                                                uint64_t seed = 0) {
    SequenceIterator iterator(dataset, RandomKey(seed), /*shuffle=*/true);
    std::vector<PackedSequence> sequences(dataset.get_sequence_count());
    int64_t global_index = index * dataset.get_sequence_count();
    for (PackedSequence& sequence : sequences) sequence = iterator.get_sequence(global_index++);
    return sequences;
  }

  static Ids get_first_inputs(const std::vector<PackedSequence>& sequences) {
    Ids ids;
    for (const PackedSequence& sequence : sequences) ids.push_back(sequence.inputs[0]);
    return ids;
  }

  // Returns every (input, target) pair, sorted, and checks the lengths of the sequences.
  std::vector<std::pair<int32_t, int32_t>> get_input_target_pairs(
      const std::vector<PackedSequence>& sequences) const {
    std::vector<std::pair<int32_t, int32_t>> result;
    for (const PackedSequence& sequence : sequences) {
      EXPECT_TRUE(std::ssize(sequence.inputs) == options.length || &sequence == &sequences.back());
      EXPECT_TRUE(options.isolate_documents || sequence.segment_lengths.size() == 1);
      size_t i = 0;
      for (const int32_t size : sequence.segment_lengths) {
        EXPECT_GT(size, 0);
        for (const size_t start = i; i < start + size; ++i) {
          EXPECT_TRUE(i == start || sequence.inputs.at(i) == sequence.targets.at(i - 1));
          result.emplace_back(sequence.inputs.at(i), sequence.targets.at(i));
        }
      }
      EXPECT_EQ(i, sequence.inputs.size());
    }
    std::ranges::sort(result);
    return result;
  }
};

TEST_F(SequencePacking, SplitDocumentContinuesInNextSequence) {
  options.length = 4;
  const Dataset dataset = prepare_documents({2, 3, 1}).train.dataset;
  ASSERT_EQ(dataset.get_sequence_count(), 2);
  EXPECT_THAT(dataset.get_sequence(0).inputs, ElementsAre(1000, 1001, 1002, 1003));
  EXPECT_THAT(dataset.get_sequence(0).targets, ElementsAre(1001, kEosId, 1003, 1004));
  EXPECT_THAT(dataset.get_sequence(0).segment_lengths, ElementsAre(2, 2));
  EXPECT_THAT(dataset.get_sequence(1).inputs, ElementsAre(1004, 1005));
  EXPECT_THAT(dataset.get_sequence(1).targets, ElementsAre(kEosId, kEosId));
  EXPECT_THAT(dataset.get_sequence(1).segment_lengths, ElementsAre(1, 1));

  SequenceIterator unshuffled(dataset, RandomKey(), /*shuffle=*/false);
  EXPECT_EQ(unshuffled.get_sequence(5).inputs, dataset.get_sequence(1).inputs);
  EXPECT_EQ(unshuffled.get_sequence(5).global_index, 5);
}

TEST_F(SequencePacking, EpochContainsEveryTargetOnce) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const RandomKey key(seed);
    options.isolate_documents = seed % 2 == 0;
    options.length = 1 + key.uniform_int(0, 40);
    // The first two span several blocks.
    std::vector<int64_t> sizes(seed < 2 ? 3000 : 1 + key.uniform_int(1, 20));
    std::vector<std::pair<int32_t, int32_t>> expected;
    int32_t token = kFirstTokenId;
    for (size_t i = 0; i < sizes.size(); ++i) {
      sizes[i] = 1 + key.uniform_int(2 + i, 50);
      if (i > 0 && !options.isolate_documents) expected.emplace_back(kEosId, token);
      for (int64_t remaining_count = sizes[i]; remaining_count > 0; --remaining_count, ++token) {
        expected.emplace_back(token, remaining_count > 1 ? token + 1 : kEosId);
      }
    }
    std::ranges::sort(expected);
    const Dataset dataset = prepare_documents(sizes).train.dataset;
    EXPECT_EQ(dataset.get_target_count(), expected.size());
    EXPECT_EQ(dataset.get_document_count(), sizes.size());
    ASSERT_EQ(get_input_target_pairs(read_epoch(dataset, seed % 3, seed)), expected) << seed;
  }
}

TEST_F(SequencePacking, WindowsSampleEntireDatasetAndSupportRandomAccess) {
  options.length = 1000;
  for (const bool isolate : {true, false}) {
    options.isolate_documents = isolate;
    const Dataset dataset = prepare_documents(std::vector<int64_t>(3000, 3), 1013).train.dataset;
    const int64_t distant_epoch = 1'000'000'007,
                  first_index = distant_epoch * dataset.get_sequence_count();
    const std::vector<PackedSequence> sequences = read_epoch(dataset, distant_epoch);

    std::vector<char> seen(kFirstTokenId + 9000 * 1013);
    int64_t inputs = 0;
    for (const PackedSequence& sequence : sequences) {
      ASSERT_TRUE(sequence.inputs.size() == 1000 || &sequence == &sequences.back());
      ASSERT_TRUE(isolate || sequence.segment_lengths.size() == 1);
      inputs += std::ssize(sequence.inputs);
      for (const int32_t id : sequence.inputs) seen[id] = 1;
    }
    EXPECT_EQ(inputs, dataset.get_target_count());
    EXPECT_EQ(std::string_view(seen.data(), seen.size()).find('\0', kFirstTokenId),
              std::string::npos);
    const Ids starts = get_first_inputs(sequences);
    EXPECT_GT(*std::max_element(starts.begin(), starts.begin() + 500), 8'700'000);

    SequenceIterator iterator(dataset, RandomKey(), /*shuffle=*/true);
    for (const int64_t index : {9000, 3, 8447, 8448}) {
      EXPECT_EQ(iterator.get_sequence(first_index + index).inputs, sequences[index].inputs);
      EXPECT_EQ(iterator.get_sequence(first_index + index).global_index, first_index + index);
    }
  }
}

TEST_F(SequencePacking, SingleDocumentIsReshuffledPerEpochAndSeed) {
  const Dataset dataset = prepare_documents({400}).train.dataset;
  const Ids order = get_first_inputs(read_epoch(dataset));
  EXPECT_FALSE(std::ranges::is_sorted(order));
  EXPECT_EQ(get_first_inputs(read_epoch(dataset)), order);
  EXPECT_NE(get_first_inputs(read_epoch(dataset, 1)), order);
  EXPECT_NE(get_first_inputs(read_epoch(dataset, 0, 1)), order);
}

TEST_F(SequencePacking, DocumentsAreRepackedEachEpoch) {
  const Dataset dataset = prepare_documents(std::vector<int64_t>(8, 1)).train.dataset;
  EXPECT_NE(read_epoch(dataset, 0)[0].inputs, read_epoch(dataset, 1)[0].inputs);
}

TEST_F(SequencePacking, TheHeldOutSplitSharesNoTokenWithTraining) {
  options.holdout.reset();
  for (const std::vector<int64_t>& sizes : {std::vector<int64_t>{3},
                                            {1, 1},
                                            {1000},
                                            {1, 1000},
                                            {1000, 1},
                                            std::vector<int64_t>(99, 7)}) {
    for (const auto& [isolate, version] :
         {std::pair(true, kDataVersion), std::pair(false, kDataVersion),
          std::pair(true, kLegacyDataVersion), std::pair(false, kLegacyDataVersion)}) {
      options.isolate_documents = isolate;
      options.version = version;
      const PreparedData data = prepare_documents(sizes);
      std::set<int32_t> tokens[2];
      for (const int part : {0, 1}) {
        const Dataset& dataset = (part == 0 ? data.train : data.validation.at("holdout")).dataset;
        EXPECT_GT(dataset.get_target_count(), 0);
        for (const auto& [input, target] : get_input_target_pairs(read_epoch(dataset)))
          tokens[part].insert({input, target});
        tokens[part].erase(kEosId);
      }
      for (const int32_t token : tokens[1]) EXPECT_FALSE(tokens[0].contains(token));
      if (options.is_legacy()) {
        EXPECT_LT(*tokens[0].rbegin(), *tokens[1].begin());
      }
      EXPECT_NEAR(tokens[1].size(), 0.05 * std::reduce(sizes.begin(), sizes.end()), 4);
    }
  }
}

TEST_F(SequencePacking, HoldoutKeepsDocumentsIntactAndCanBeSetOrDisabled) {
  const std::vector<int64_t> sizes(10, 10);
  const PreparedData unsplit = prepare_documents(sizes);
  EXPECT_TRUE(unsplit.validation.empty());

  options.holdout = 0.27;
  const PreparedData split = prepare_documents(sizes);
  EXPECT_EQ(split.train.dataset.get_target_count(), 70);
  EXPECT_EQ(split.validation.at("holdout").format_summary(),
            "3 documents, 30 targets, 4 sequences");
  EXPECT_NE(split.train.dataset.get_fingerprint(), unsplit.train.dataset.get_fingerprint());

  options.holdout.reset();
  EXPECT_TRUE(prepare_documents({2}).validation.empty());
  options.validation["wiki"] = {directory.write("b.txt", "bb")};
  const PreparedData named = prepare_documents(sizes);
  EXPECT_EQ(named.train.dataset.get_target_count(), 100);
  EXPECT_THAT(named.validation, ElementsAre(::testing::Key("wiki")));
}

TEST_F(SequencePacking, LimitedEvalSubsetIsEvenlySpaced) {
  options.length = 1;
  const Dataset dataset = prepare_documents({10}).train.dataset;
  EXPECT_EQ(EvalSubset(dataset).size(), 10);
  EXPECT_EQ(EvalSubset(dataset, 11).size(), 10);
  const EvalSubset subset(dataset, 4);
  ASSERT_EQ(subset.size(), 4);
  EXPECT_THAT(get_first_inputs({subset.get_sequence(0), subset.get_sequence(1),
                                subset.get_sequence(2), subset.get_sequence(3)}),
              ElementsAre(1000, 1002, 1005, 1007));
}

TEST(Permute, IsABijection) {
  for (const int64_t size : {1, 2, 3, 255, 256, 257, 5000}) {
    std::set<int64_t> values;
    for (int64_t i = 0; i < size; ++i) values.insert(permute(i, size, RandomKey(size)));
    EXPECT_EQ(values.size(), size);
    EXPECT_EQ(*values.rbegin(), size - 1);
  }
}

TEST(Permute, MakesEveryOrderEquallyLikely) {
  std::map<std::pair<int64_t, int64_t>, int> counts;
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    ++counts[{permute(0, 3, RandomKey(seed)), permute(1, 3, RandomKey(seed))}];
  }
  ASSERT_EQ(counts.size(), 6);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 500, 80);  // 4 sigma
}

}  // namespace
}  // namespace tandem::data
