#include "tandem/data/cache/tokenizer_callbacks.h"

#include "tandem/core/error.h"
#include "tandem/data/readers/documents.h"

namespace tandem::data {

void TokenizerCallbacks::encode_with_bos(std::string_view text, std::vector<int32_t>& ids) const {
  if (bos_token_id) ids.push_back(*bos_token_id);
  const auto text_start = std::ssize(ids);
  encode(text, ids);
  if (deduplicate_delimiters && text_start < std::ssize(ids) && ids[text_start] == bos_token_id) {
    ids.erase(ids.begin() + text_start);
  }
}

void TokenizerCallbacks::append_eos(size_t text_start, std::vector<int32_t>& ids) const {
  if (deduplicate_delimiters) {
    // A line break often follows the EOS token.
    size_t end = ids.size();
    while (end > text_start && !is_special(ids[end - 1]) && is_blank(id_to_bytes(ids[end - 1])))
      --end;
    if (end > text_start && ids[end - 1] == eos_token_id) ids.resize(end - 1);
  }
  ids.push_back(eos_token_id);
}

std::vector<int32_t> get_required_token_ids(const DataOptions& options,
                                            const TokenizerCallbacks& tokenizer) {
  std::vector<int32_t> ids;
  for (const std::string& token : get_required_tokens(options)) {
    const std::optional<int32_t> id = tokenizer.token_to_id(token);
    if (!id) {
      throw UserError(
          "the tokenizer has no token {}, which the objective {} needs; use a model that was "
          "trained with that objective",
          token, get_objective_name(options.objective));
    }
    ids.push_back(*id);
  }
  return ids;
}

}  // namespace tandem::data
