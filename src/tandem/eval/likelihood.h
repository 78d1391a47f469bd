#pragma once

#include <span>
#include <vector>

#include "tandem/models/model.h"

namespace tandem::eval {

// Neither part is empty, and `continuation` fits in the model's context length. In an
// encoder-decoder, `context` is the encoder's input.
struct LikelihoodQuery {
  std::vector<int32_t> context, continuation;
};

struct Likelihood {
  double log_likelihood = 0;
  bool is_greedy = true;  // whether each token was the argmax
};

// Returns the log-likelihood of each continuation given its context, which is left-truncated if it
// is too long. A prefix that queries share is computed once per batch.
std::vector<Likelihood> compute_likelihoods(const models::Model& model,
                                            std::span<const LikelihoodQuery> queries,
                                            int64_t max_batch_tokens);

}  // namespace tandem::eval
