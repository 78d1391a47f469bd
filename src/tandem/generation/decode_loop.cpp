#include "tandem/generation/decode_loop.h"

#include <ATen/core/grad_mode.h>

namespace tandem::generation {
namespace {

struct DecodeState {
  const DecodeRequest* request;
  std::vector<int32_t> pending_ids;  // not yet in the KV cache: the prompt, then the newest tokens
  int64_t first_slot = 0, cached_count = 0;
  int64_t source_begin = 0, source_size = 0;
};

// Runs the model on the sequences' `pending_ids`, and on `source` unless it is empty, and updates
// the KV cache. Returns logits of shape [sequence_count, vocab_size] on the CPU.
at::Tensor compute_next_logits(const models::Model& model, std::vector<DecodeState>& sequences,
                               std::span<const int32_t> source, models::KvCache& cache,
                               const DecodeOptions& options) {
  std::vector<kernels::Segment> segments, cross_segments, encoder_segments;
  std::vector<int32_t> ids, type_ids, last_token_indices;
  for (DecodeState& sequence : sequences) {
    const int64_t begin = std::ssize(ids), count = std::ssize(sequence.pending_ids);
    type_ids.resize(begin + count, sequence.cached_count > 0 ? 1 : 0);
    sequence.cached_count += count;
    segments.push_back({begin, count, sequence.first_slot, sequence.cached_count});
    if (options.marks_generated_tokens)
      segments.back().prefix_length = std::ssize(sequence.request->prompt_ids);
    cross_segments.push_back({begin, count, sequence.source_begin, sequence.source_size});
    encoder_segments.push_back(
        {sequence.source_begin, sequence.source_size, sequence.source_begin, sequence.source_size});
    ids.insert(ids.end(), sequence.pending_ids.begin(), sequence.pending_ids.end());
    last_token_indices.push_back(ids.size() - 1);
  }
  const c10::Device device = model.device();
  models::Batch batch{{segments, {}, device}, ops::upload(ids, device)};
  if (options.marks_generated_tokens) batch.type_ids = ops::upload(type_ids, device);
  if (has_encoder(model))
    batch.cross_attention_layout = ops::VarlenLayout(cross_segments, {}, device);
  if (!source.empty()) {
    batch.source =
        models::Batch::Source{{encoder_segments, {}, device}, ops::upload(source, device)};
  }
  const at::Tensor last_hidden_states = model.compute_hidden_states_at(
      ops::upload(last_token_indices, device), batch, {batch.rows, &cache});
  return ops::compute_logits(last_hidden_states, model.head()).to(at::kCPU, at::kFloat);
}

void decode_batch(const models::Model& model, std::span<const DecodeRequest> requests,
                  const DecodeOptions& options) {
  std::vector<DecodeState> active;
  std::vector<int32_t> source;
  models::KvCache cache{0};
  for (const DecodeRequest& request : requests) {
    DecodeState& sequence = active.emplace_back(&request, request.prompt_ids, cache.slot_count);
    if (has_encoder(model)) {
      sequence.pending_ids = {model.get_decoder_start_token_id()};
      sequence.source_begin = std::ssize(source);
      sequence.source_size = std::ssize(request.prompt_ids);
      source.insert(source.end(), request.prompt_ids.begin(), request.prompt_ids.end());
    }
    cache.slot_count += std::min(model.dimensions().context,
                                 std::ssize(sequence.pending_ids) + request.max_new_tokens);
  }
  while (!active.empty()) {
    const at::Tensor logits =
        compute_next_logits(model, active, std::exchange(source, {}), cache, options);
    for (int64_t i = 0; i < std::ssize(active); ++i) {
      active[i].pending_ids = active[i].request->select_tokens(
          std::span(logits[i].data_ptr<float>(), logits.size(1)), active[i].cached_count);
    }
    std::erase_if(active, [](const DecodeState& sequence) { return sequence.pending_ids.empty(); });
  }
}

}  // namespace

bool has_encoder(const models::Model& model) { return model.dimensions().encoder.layers > 0; }

void run_decode_loop(const models::Model& model, std::span<const DecodeRequest> requests,
                     const DecodeOptions& options) {
  const at::NoGradGuard no_grad;
  while (!requests.empty()) {
    const size_t count = std::min<size_t>(requests.size(), options.batch_size);
    decode_batch(model, requests.first(count), options);
    requests = requests.subspan(count);
  }
}

}  // namespace tandem::generation
