#include "tandem/checkpoint/untrained_tokens.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "tandem/checkpoint/formats/tensor_file.h"

namespace tandem::checkpoint {
namespace {

// Relative to the median norm of a row. Weight decay shrinks an unused row of an untied embedding
// to nothing, as in Llama 3, and transformers initializes a new row to the mean.
constexpr double kMaxUntrainedDistance = 0.05;
// All unused rows of a head get the same gradient. In SmolLM2-135M, the row of <|im_end|> has a
// cosine of 0.9999 with another before instruction tuning, and of 0.991 after.
constexpr double kMinUntrainedCosine = 0.998;

}  // namespace

std::set<int32_t> find_untrained_tokens(const at::Tensor& embedding,
                                        const std::set<int32_t>& token_ids,
                                        const tokenizer::Tokenizer& tokenizer) {
  if (embedding.dim() != 2 || embedding.numel() == 0) return {};
  std::vector<int32_t> special_ids;
  std::vector<at::Tensor> special_rows = {at::zeros({0, embedding.size(1)})};
  for (const int32_t id : token_ids) {
    if (id >= embedding.size(0) || !tokenizer.is_special(id)) continue;
    special_ids.push_back(id);
    const at::Tensor row = embedding.slice(0, id, id + 1).to(at::kFloat);
    special_rows.push_back(row.div(row.norm()));
  }
  const at::Tensor directions = at::cat(special_rows);
  const at::Tensor mean = at::zeros({embedding.size(1)});
  const at::Tensor parallel_counts = at::zeros({directions.size(0)}, at::kLong);
  std::vector<at::Tensor> norms;
  for (const at::Tensor& chunk : split_into_chunks(embedding)) {
    const at::Tensor rows = chunk.to(at::kFloat);
    norms.push_back(rows.norm(2, 1));
    mean.add_(rows.sum(0), 1.0 / embedding.size(0));
    parallel_counts.add_(directions.mm(rows.t()).div(norms.back()).gt(kMinUntrainedCosine).sum(1));
  }

  std::set<int32_t> untrained;
  for (size_t i = 0; i < special_ids.size(); ++i) {
    // Each row is parallel to itself.
    if (parallel_counts[i].item<int64_t>() > 1) untrained.insert(special_ids[i]);
  }
  const double max_distance = kMaxUntrainedDistance * at::cat(norms).median().item<double>();
  for (const int32_t id : token_ids) {
    if (id >= embedding.size(0)) break;
    const at::Tensor row = embedding[id].to(at::kFloat);
    if (row.norm().minimum(row.sub(mean).norm()).item<double>() <= max_distance)
      untrained.insert(id);
  }
  return untrained;
}

}  // namespace tandem::checkpoint
