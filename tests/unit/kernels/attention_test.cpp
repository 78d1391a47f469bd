#include "unit/kernels/fixture.h"

namespace tandem::kernels::cpu {
namespace {

using AttentionTest = KernelTest;
TANDEM_KERNEL_SUITE(AttentionTest);

// Queries, keys and values are packed in one array, and so are their gradients.
struct AttentionCase {
  AttentionCase(Type type, int64_t heads, int64_t head_size,
                std::initializer_list<std::pair<int64_t, int64_t>> lengths)
      : op{type, heads, head_size}, width(heads * head_size) {
    int64_t queries = 0, keys = 0;
    for (const auto& [query_count, key_count] : lengths) {
      segments.push_back({queries, query_count, keys, key_count});
      queries += query_count;
      keys += key_count;
    }
    token_count = std::max(queries, keys);
    op.scale = 1 / std::sqrt(head_size);
  }

  // Returns out and the gradients.
  std::pair<Array, Array> run(Array& qkv, Array& d_out) {
    Array out(op.type, token_count * width, 0), d_qkv(op.type, 3 * token_count * width, 0);
    std::vector<float> saved(token_count * op.head_count);
    const auto get_heads = [&](Array& array, int index) {
      return Heads{array.data(index * width), 3 * width};
    };
    op.segments = segments;
    op.q = get_heads(qkv, 0);
    op.k = get_heads(qkv, 1);
    op.v = get_heads(qkv, 2);
    op.out = {out.data(), width};
    op.saved_statistics = saved.data();
    get_backend().attention(op);
    get_backend().attention_backward(op, {d_out.data(), width}, get_heads(d_qkv, 0),
                                     get_heads(d_qkv, 1), get_heads(d_qkv, 2));
    return {out, d_qkv};
  }

  void add_expected(const Segment& segment, int64_t head, int64_t query, const double* qkv,
                    const double* d_out, double* out, double* d_qkv) const {
    const int64_t token = segment.query_begin + query, size = op.head_size;
    const int64_t key_count =
        op.causal ? query + 1 + segment.key_length - segment.query_length : segment.key_length;
    if (key_count <= 0) return;
    const int64_t q = 3 * token * width + head * size, o = token * width + head * size;
    const auto get_key_offset = [&](int64_t j) {
      return (3 * (segment.key_begin + j) + 1) * width + head * size;
    };

    Doubles weights(key_count), factors(key_count, 1), d_weights(key_count);
    double sum = 0, mean = 0;
    for (int64_t j = 0; j < key_count; ++j) {
      if (op.dropout.token_keys != nullptr) {
        factors[j] = get_dropout_factor(
            op.dropout, compute_stream_bits(op.dropout.get_token_stream(token), head), j);
      }
      double score = 0, d_weight = 0;
      for (int64_t i = 0, k = get_key_offset(j); i < size; ++i) {
        score += qkv[q + i] * qkv[k + i];
        d_weight += d_out[o + i] * qkv[k + width + i];
      }
      weights[j] = std::exp(op.scale * score);
      d_weights[j] = d_weight * factors[j];
      sum += weights[j];
      mean += weights[j] * d_weights[j];
    }
    for (int64_t j = 0; j < key_count; ++j) {
      const double weight = weights[j] / sum * factors[j];
      const double d_score = weights[j] / sum * (d_weights[j] - mean / sum) * op.scale;
      for (int64_t i = 0, k = get_key_offset(j); i < size; ++i) {
        out[o + i] += weight * qkv[k + width + i];
        d_qkv[q + i] += d_score * qkv[k + i];
        d_qkv[k + i] += d_score * qkv[q + i];
        d_qkv[k + width + i] += weight * d_out[o + i];
      }
    }
  }

  Attention op;
  int64_t width, token_count;
  std::vector<Segment> segments;
};

TEST_P(AttentionTest, MatchesNaiveImplementation) {
  std::vector<AttentionCase> test_cases = {{type, 2, 1, {{1, 1}, {5, 5}, {3, 0}, {0, 4}, {20, 7}}},
                                           {type, 3, 7, {{33, 33}, {2, 2}, {1, 601}, {14, 530}}},
                                           {type, 1, 4, {{301, 301}}},
                                           {type, 2, 64, {{70, 70}}},
                                           {type, 1, 255, {{19, 35}}}};
  for (int i = 0; i < 4; ++i) {
    test_cases.push_back(
        {type, sample_size(2), sample_size(40), {{sample_size(50), sample_size(70)}}});
  }
  for (AttentionCase& test_case : test_cases) {
    for (const int variant : {0, 1, 2}) {
      SCOPED_TRACE(testing::Message()
                   << "size " << test_case.op.head_size << ", variant " << variant);
      test_case.op.causal = variant > 0;
      test_case.op.dropout = variant == 1 ? Dropout{} : make_dropout(test_case.token_count);
      Array qkv = make_random_array(type, 3 * test_case.token_count * test_case.width, 2);
      Array d_out = make_random_array(type, test_case.token_count * test_case.width);
      const Doubles inputs = qkv.to_doubles(), d_outs = d_out.to_doubles();
      Doubles expected_out(d_outs.size()), expected_gradients(inputs.size());
      for (const Segment& segment : test_case.segments) {
        for (int64_t i = 0; i < test_case.op.head_count * segment.query_length; ++i) {
          test_case.add_expected(segment, i / segment.query_length, i % segment.query_length,
                                 inputs.data(), d_outs.data(), expected_out.data(),
                                 expected_gradients.data());
        }
      }
      auto [out, d_qkv] = test_case.run(qkv, d_out);
      // In bfloat16, the weights and `out` are rounded before they are used again.
      const double tolerance = type == Type::kFloat32 ? 2e-6 : 0x1p-6;
      EXPECT_TRUE(is_close(out, expected_out, tolerance));
      EXPECT_TRUE(is_close(d_qkv, expected_gradients, tolerance));
    }
  }
}

TEST_P(AttentionTest, IsIndependentOfThreadCountAndEarlierCalls) {
  AttentionCase test_case(type, 1, 23, {{1201, 1201}, {77, 77}});
  test_case.op.causal = true;
  test_case.op.dropout = make_dropout(test_case.token_count);
  Array qkv = make_random_array(type, 3 * test_case.token_count * test_case.width, 2);
  Array d_out = make_random_array(type, test_case.token_count * test_case.width);
  omp_set_num_threads(1);
  const auto single_thread_result = test_case.run(qkv, d_out);

  Array poison(type, 3 * test_case.token_count * test_case.width);
  EXPECT_TRUE(std::isnan(test_case.run(poison, poison).first.to_doubles().back()));
  EXPECT_TRUE(test_case.run(qkv, d_out) == single_thread_result);
  omp_set_num_threads(16);
  EXPECT_TRUE(test_case.run(qkv, d_out) == single_thread_result);
}

}  // namespace
}  // namespace tandem::kernels::cpu
