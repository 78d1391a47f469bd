#include "tandem/eval/likelihood.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <numeric>

namespace tandem::eval {
namespace {

using Ids = std::vector<int32_t>;

// A query as model inputs. Its last inputs predict `targets`.
struct QuerySequence {
  Ids source, inputs;
  const Ids* targets;
  Likelihood* result;
};

QuerySequence make_query_sequence(const LikelihoodQuery& query, const models::Model& model,
                                  Likelihood& result) {
  const models::Dimensions dimensions = model.dimensions();
  const bool has_encoder = dimensions.encoder.layers > 0;
  QuerySequence sequence{.targets = &query.continuation, .result = &result};
  sequence.inputs = has_encoder ? Ids{model.get_decoder_start_token_id()} : query.context;
  if (has_encoder) sequence.source = query.context;
  sequence.inputs.insert(sequence.inputs.end(), query.continuation.begin(),
                         query.continuation.end() - 1);
  Ids& truncated_ids = has_encoder ? sequence.source : sequence.inputs;
  truncated_ids.erase(
      truncated_ids.begin(),
      truncated_ids.end() - std::min(std::ssize(truncated_ids), dimensions.usual_context));
  return sequence;
}

// A prefix tree of sorted sequences: each adds only the tokens after its common prefix with the
// previous one.
class PrefixTree {
 public:
  int64_t get_common_prefix_length(const QuerySequence& next) const {
    if (sequences_.empty() || sequences_.back()->source != next.source) return 0;
    return std::ranges::mismatch(next.inputs, sequences_.back()->inputs).in1 - next.inputs.begin();
  }

  // Each branch gets a copy of its prefix's keys, so those count toward the size.
  int64_t compute_token_cost() const {
    constexpr int64_t kKeysPerToken = 16;
    return std::max(std::ssize(ids_) + std::ssize(source_),
                    std::ssize(key_indices_) / kKeysPerToken);
  }

  void add(const QuerySequence& sequence) {
    const int64_t prefix_length = get_common_prefix_length(sequence),
                  length = std::ssize(sequence.inputs);
    if (!sequence.source.empty() && prefix_length == 0) {
      const int64_t begin = std::ssize(source_), count = std::ssize(sequence.source);
      encoder_segments_.push_back({begin, count, begin, count});
      source_.insert(source_.end(), sequence.source.begin(), sequence.source.end());
    }
    path_.resize(length);
    if (const int64_t begin = std::ssize(ids_), count = length - prefix_length; count > 0) {
      std::iota(path_.begin() + prefix_length, path_.end(), begin);
      segments_.push_back({begin, count, std::ssize(key_indices_), length});
      if (!encoder_segments_.empty()) {
        cross_segments_.push_back({begin, count, encoder_segments_.back().key_begin,
                                   encoder_segments_.back().key_length});
      }
      ids_.insert(ids_.end(), sequence.inputs.begin() + prefix_length, sequence.inputs.end());
      key_indices_.insert(key_indices_.end(), path_.begin(), path_.end());
    }
    target_indices_.insert(target_indices_.end(), path_.end() - std::ssize(*sequence.targets),
                           path_.end());
    targets_.insert(targets_.end(), sequence.targets->begin(), sequence.targets->end());
    sequences_.push_back(&sequence);
  }

  void evaluate(const models::Model& model) const {
    const c10::Device device = model.device();
    models::Batch batch{{segments_, {}, device}, ops::upload(ids_, device)};
    if (key_indices_.size() > ids_.size())
      batch.rows.key_token_indices = ops::upload(key_indices_, device);
    if (!source_.empty()) {
      batch.source =
          models::Batch::Source{{encoder_segments_, {}, device}, ops::upload(source_, device)};
      batch.cross_attention_layout = ops::VarlenLayout(cross_segments_, {}, device);
    }
    const at::Tensor states =
        model.compute_hidden_states_at(ops::upload(target_indices_, device), batch, {batch.rows});
    const ops::Loss loss =
        ops::linear_cross_entropy(states, model.head(), ops::upload(targets_, device), 1);
    const at::Tensor losses = loss.per_target.cpu(),
                     correct_mask = loss.compute_correct_mask().cpu();
    int64_t target_index = 0;
    for (const QuerySequence* sequence : sequences_) {
      for (const int64_t end = target_index + std::ssize(*sequence->targets); target_index < end;
           ++target_index) {
        sequence->result->log_likelihood -= losses.const_data_ptr<float>()[target_index];
        sequence->result->is_greedy &= correct_mask.const_data_ptr<bool>()[target_index];
      }
    }
  }

 private:
  std::vector<const QuerySequence*> sequences_;
  std::vector<kernels::Segment> segments_, encoder_segments_, cross_segments_;
  Ids ids_, source_, targets_;
  Ids path_, key_indices_, target_indices_;  // indices into ids_; path_ is the last sequence's
};

}  // namespace

std::vector<Likelihood> compute_likelihoods(const models::Model& model,
                                            std::span<const LikelihoodQuery> queries,
                                            int64_t max_batch_tokens) {
  const at::NoGradGuard no_grad;
  std::vector<Likelihood> results(queries.size());
  std::vector<QuerySequence> sequences;
  sequences.reserve(queries.size());
  for (size_t i = 0; i < queries.size(); ++i) {
    sequences.push_back(make_query_sequence(queries[i], model, results[i]));
  }
  std::ranges::sort(sequences, {}, [](const QuerySequence& sequence) {
    return std::tie(sequence.source, sequence.inputs);
  });

  PrefixTree tree;
  for (const QuerySequence& sequence : sequences) {
    // A batch may reach twice `max_batch_tokens`, so that the choices of one example stay together.
    const int64_t prefix_length = tree.get_common_prefix_length(sequence);
    const bool shares_context =
        prefix_length > 0 &&
        (!sequence.source.empty() ||
         prefix_length > std::ssize(sequence.inputs) - std::ssize(*sequence.targets));
    if (tree.compute_token_cost() >= (shares_context ? 2 : 1) * max_batch_tokens)
      std::exchange(tree, {}).evaluate(model);
    tree.add(sequence);
  }
  if (!sequences.empty()) tree.evaluate(model);
  return results;
}

}  // namespace tandem::eval
