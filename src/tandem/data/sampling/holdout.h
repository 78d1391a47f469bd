// The part of the training data that is reserved for validation.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "tandem/data/cache/token_range.h"
#include "tandem/data/options.h"

namespace tandem::data {

// The fraction of the training data to hold out.
double get_holdout_fraction(const DataOptions& options);

// Returns the sorted spans of `tokens` to hold out: a seeded sample of its records or documents,
// and of chunks of documents that are larger than the holdout. Empty if `tokens` is too small.
// `documents_per_record` is 0 for plain documents. A record is never split.
std::vector<TokenSpan> select_holdout(const TokenRange& tokens, int64_t documents_per_record,
                                      const DataOptions& options);

// The holdouts of a mixture's sets, by content, so that no set trains on another's.
class HoldoutIndex {
 public:
  void add(const std::string& set_name, const TokenRange& tokens, int64_t documents_per_record,
           std::span<const TokenSpan> holdout);

  // Returns `tokens` without `local_holdout` and without the holdouts of all other sets.
  TokenRange exclude_holdouts(const std::string& set_name, const TokenRange& tokens,
                              int64_t documents_per_record,
                              std::vector<TokenSpan> local_holdout = {}) const;

 private:
  struct Entry {
    std::string set_name;
    TokenSpan span;  // from the start of the record or document
  };

  // By the token count and then the hash of the record or document, so that few need hashing.
  std::map<int64_t, std::multimap<std::string, Entry>> entries_;
};

}  // namespace tandem::data
