// The autoregressive loop behind text and image generation.
#pragma once

#include <functional>
#include <span>

#include "tandem/models/model.h"

namespace tandem::generation {

struct DecodeRequest {
  std::vector<int32_t> prompt_ids;  // for an encoder-decoder, the encoder's
  int64_t max_new_tokens;
  // Receives the logits of the next token, and the number of tokens that the decoder has read.
  // Returns the tokens to read next, or none to finish.
  std::function<std::vector<int32_t>(std::span<float> logits, int64_t length)> select_tokens;
};

struct DecodeOptions {
  int64_t batch_size;
  // Gives generated tokens type 1, and makes the prompt the prefix of a local attention mask.
  bool marks_generated_tokens = false;
};

// Runs the requests `options.batch_size` at a time with a KV cache, until each has finished.
void run_decode_loop(const models::Model& model, std::span<const DecodeRequest> requests,
                     const DecodeOptions& options);

bool has_encoder(const models::Model& model);

}  // namespace tandem::generation
