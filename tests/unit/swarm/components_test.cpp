#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "tandem/kernels/update.h"
#include "tandem/swarm/protocol/compressor.h"
#include "tandem/swarm/protocol/planning.h"
#include "tandem/swarm/protocol/wire.h"

namespace tandem::swarm {
namespace {

using enum Codec;
using testing::DoubleNear;
using testing::ElementsAre;

std::vector<float> make_normal_values(int64_t size, double standard_deviation, double mean = 0) {
  std::mt19937 random(size);
  std::vector<float> values(size);
  for (float& value : values)
    value = mean + standard_deviation * std::normal_distribution()(random);
  return values;
}

std::vector<float> round_trip(Codec codec, const std::vector<float>& values) {
  const Chunk chunk{0, std::ssize(values), codec};
  const Blob blob = chunk.encode(values.data());
  EXPECT_EQ(blob.size(), chunk.get_encoded_size());
  std::vector<float> decoded(values.size());
  // Unaligned, as in a received message.
  chunk.decode(Blob("x" + std::string(blob.bytes())).slice(1, blob.size()), decoded.data());
  return decoded;
}

TEST(SampleSet, MatchesStandardSetOperations) {
  std::mt19937 random(0);
  const auto make_random_set = [&] {
    SampleSet samples;
    for (int i = random() % 5; i > 0; --i)
      samples = samples + SampleSet::from_range(random() % 30, random() % 30);
    return samples;
  };
  for (int i = 0; i < 500; ++i) {
    const SampleSet a = make_random_set(), b = make_random_set();
    std::vector<int64_t> expected_union, expected_difference;
    std::ranges::set_union(a.to_vector(), b.to_vector(), std::back_inserter(expected_union));
    std::ranges::set_difference(a.to_vector(), b.to_vector(),
                                std::back_inserter(expected_difference));
    EXPECT_EQ((a + b).to_vector(), expected_union);
    EXPECT_EQ((a - b).to_vector(), expected_difference);
    EXPECT_EQ(b.contains(a), expected_difference.empty());
    EXPECT_TRUE((a + b).is_valid() && (a - b).is_valid());
    expected_union.resize(std::min<size_t>(expected_union.size(), 4));
    EXPECT_EQ((a + b).first(4).to_vector(), expected_union);
  }
}

TEST(Codecs, KeepTheirPrecisionAtAnyScaleAndSize) {
  for (const auto& [codec, bound] :
       {std::pair(kNone, 0.0), {kFloat16, 4e-4}, {kUniform8, 0.03}, {kBlockwise8, 0.02}}) {
    for (const int64_t size : {1, 17, 4096, 10001}) {
      for (const double scale : {0.0, 1e-20, 1.0, 1e20}) {
        const std::vector<float> values = make_normal_values(size, scale),
                                 decoded = round_trip(codec, values);
        double error = 0, norm = 0;
        for (int64_t i = 0; i < size; ++i) {
          error += std::pow(1.0 * decoded[i] - values[i], 2);
          norm += std::pow(values[i], 2);
        }
        EXPECT_LE(std::sqrt(error), bound * std::sqrt(norm)) << size << " of " << scale;
      }
    }
  }
}

TEST(Codecs, UniformBucketsDecodeToTheMeanOfTheirValues) {
  const std::vector<float> values = make_normal_values(5000, 2, 7),
                           decoded = round_trip(kUniform8, values);
  std::map<float, std::vector<double>> buckets;
  for (size_t i = 0; i < values.size(); ++i) buckets[decoded[i]].push_back(values[i]);
  EXPECT_THAT(buckets.size(), testing::AllOf(testing::Gt(230), testing::Le(256)));
  for (const auto& [code, bucket_values] : buckets) {
    EXPECT_NEAR(
        code, std::reduce(bucket_values.begin(), bucket_values.end()) / bucket_values.size(), 1e-5);
  }
  EXPECT_THAT(round_trip(kUniform8, std::vector<float>(100, 3)), testing::Each(3));
}

TEST(Codecs, BlockwiseSelectsTheNearestCode) {
  const std::vector<float> values = make_normal_values(300, 1),
                           decoded = round_trip(kBlockwise8, values);
  const float scale = std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); }));
  for (size_t i = 0; i < values.size(); ++i) {
    const float nearest =
        std::ranges::min(kernels::make_moment_codebook(true), {},
                         [&](float code) { return std::abs(code * scale - values[i]); });
    EXPECT_FLOAT_EQ(decoded[i], nearest * scale);
  }
}

TEST(Layouts, CoverTheVectorAndAdaptToSize) {
  const std::vector<int64_t> tensor_sizes = {5, 65536, 7, 65537, 3, 1};
  for (const Codec codec : {kNone, kUniform8, kSizeAdaptive}) {
    int64_t covered = 0, quantized_count = 0;
    for (const Chunk& chunk : make_chunk_layout(tensor_sizes, codec)) {
      EXPECT_EQ(chunk.offset, covered);
      covered += chunk.size;
      quantized_count += chunk.codec == kUniform8 ? chunk.size : 0;
    }
    EXPECT_EQ(covered, std::reduce(tensor_sizes.begin(), tensor_sizes.end()));
    EXPECT_EQ(quantized_count, codec == kNone ? 0 : 65537 + (codec == kUniform8 ? 65536 : 0));
  }
}

TEST(Compressors, ErrorFeedbackCompensatesForCompressionError) {
  constexpr int64_t kRounds = 400;
  const std::vector<float> update = make_normal_values(80 * 64 + 9, 1);
  for (const Codec codec : {kUniform8, kBlockwise8, kPowerSgd}) {
    Compressor compressor({{80, 64}, {1, 9}}, {.codec = codec, .powersgd_rank = 16}, kRounds);
    std::vector<float> sum(update.size()), total(update.size());
    for (int64_t round = 1; round <= kRounds; ++round) {
      compressor.encode_update(
          round, make_normal_values(std::ssize(update), 100).data());  // superseded below
      compressor.decode_sum(round, compressor.encode_update(round, update.data()).chunks, true,
                            sum.data());
      if (codec == kPowerSgd && round % 2 == 1) continue;
      std::ranges::transform(total, sum, total.begin(), std::plus());
    }
    double squared_error = 0;
    for (size_t i = 0; i < update.size(); ++i)
      squared_error +=
          std::pow(total[i] / (codec == kPowerSgd ? kRounds / 2 : kRounds) - update[i], 2);
    // A single round is off by 0.01 in 8 bits, and by 0.8 at this rank.
    EXPECT_LT(std::sqrt(squared_error / update.size()), codec == kPowerSgd ? 0.04 : 5e-4);
  }
}

TEST(Compressors, PowerSgdRecoversALowRankMatrix) {
  std::vector<float> matrix(30 * 50), sum(matrix.size());
  for (size_t i = 0; i < matrix.size(); ++i)
    matrix[i] = std::sin(std::floor(i / 50.0) + 2.0 * (i % 50));
  Compressor compressor({{30, 50}}, {.codec = kPowerSgd, .powersgd_rank = 3}, 10);
  for (const int64_t round : {1, 2}) {
    const ChunkedBuffer chunks = compressor.encode_update(round, matrix.data()).chunks;
    EXPECT_EQ(chunks[0].size(), 4 + 2 * 3 * (round == 1 ? 30 : 50));
    compressor.decode_sum(round, chunks, /*is_included=*/false, sum.data());
  }
  EXPECT_THAT(sum, testing::Pointwise(testing::FloatNear(2e-3), matrix));
  matrix[7] = INFINITY;
  EXPECT_TRUE(compressor.encode_update(3, matrix.data()).chunks.empty());
}

TEST(Planning, PartitionEqualizesTransferTimes) {
  // 1 + 2f over the bandwidth is equal for the first two, and the third is too slow for any
  // fraction.
  EXPECT_THAT(partition_by_bandwidth(
                  std::vector<ReducerCapacity>{{100, false}, {150, false}, {10, false}}, 4),
              ElementsAre(DoubleNear(0.3, 1e-6), DoubleNear(0.7, 1e-6), 0));
  EXPECT_THAT(partition_by_bandwidth(std::vector<ReducerCapacity>{{100, false}, {1000, true}}, 4),
              ElementsAre(0, 1));
}

TEST(Planning, OnlyAnOutlierIsScaledDown) {
  const Contribution small{1, 1, {.target_count = 10}}, large{1, 30, {.target_count = 300}};
  const Contribution outlier{1, 1000, {.target_count = 10}};
  std::vector<const Contribution*> contributions(40, &small);
  contributions.insert(contributions.end(), {&large, &outlier});
  const std::vector<float> factors = compute_clip_factors(contributions, 10);
  EXPECT_EQ(std::ranges::count(factors, 1), 41);
  EXPECT_FLOAT_EQ(factors.back(), 0.01);
}

TEST(Messages, RoundTripAndRejectCorruptInput) {
  const BatchStats stats{1, 2, 3, 4, {0.5, 1.5}};
  const std::vector<Message> messages = {
      PeerStatus{.name = "a",
                 .head = Head{3, 4},
                 .assignment_progress = {{4, {{1, 5}}, {}, Contribution{9, 1, stats}}}},
      WorkAssignment{1, 2, {{3, 8, 9, 12}}, 5}, ReducePlan{1, 2, {}, {{3, 4, 1}}, {{5, 0, 6}}},
      CommitsResponse{
          {},
          {{.contributors = {{"b", 1, 2}}, .stats = stats, .hashes = {{}}, .weight_sample = {1}}}},
      ChunkResponse{1, 2, Blob("bytes")}};
  std::mt19937 random(0);
  for (const Message& message : messages) {
    const std::string bytes = wire::encode(message);
    EXPECT_EQ(wire::encode(decode_message(Blob(bytes))), bytes);
    EXPECT_THROW(decode_message(Blob(bytes + "x")), ParseError);
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_THROW(decode_message(Blob(bytes.substr(0, size))), ParseError);
    }
    int rejected_count = 0;
    for (int i = 0; i < 2000; ++i) {
      std::string corrupt = bytes;
      corrupt[random() % bytes.size()] = random();
      try {
        decode_message(Blob(corrupt));
      } catch (const ParseError&) {
        ++rejected_count;
      }
    }
    EXPECT_GT(rejected_count, 0);
  }
  for (const Message& invalid :
       std::vector<Message>{PeerStatus{.name = "\x1b[2J"}, WorkAssignment{1, 2, {{5, 3}}},
                            ReduceReport{.squared_norms = {INFINITY}}}) {
    EXPECT_THROW(decode_message(Blob(wire::encode(invalid))), ParseError);
  }
}

}  // namespace
}  // namespace tandem::swarm
