// Builds datasets from paths. Text is tokenized once, into a cache under $TANDEM_CACHE or else the
// user's cache directory.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/options.h"
#include "tandem/data/sampling/dataset.h"
#include "tandem/data/skip_counts.h"
#include "tandem/distributed/collective_errors.h"

namespace tandem::data {

struct PreparedSet {
  Dataset dataset;
  int64_t file_count = 0;
  SkipCounts skip_counts;

  // Whether the files contain records rather than documents.
  bool has_records = false;
  // A mixture's sets, each with its name and fraction: "wiki, 23% of the sequences".
  std::vector<std::pair<std::string, PreparedSet>> components;

  // Returns "3 files, 120 documents, 5,120 targets, 40 sequences; dropped 2 empty documents", and
  // for a mixture one more line per set. With `count_all`, also counts a dataset of unknown size.
  std::string format_summary(bool count_all = false) const;
  // Logs the fraction of records that are longer than the sequences, if there are any.
  void log_truncation_warning(const std::string& name) const;

  void set_length(int64_t length);
};

struct PreparedData {
  PreparedSet train;
  // A split that was held out of the training data is named `holdout`, or `holdout_NAME` in a
  // mixture.
  std::map<std::string, PreparedSet> validation;
};

// Objects that the callbacks in `tokenizer` reference must outlive the result. The result does not
// use `group`.
PreparedData prepare_data(const DataOptions& options, const TokenizerCallbacks& tokenizer,
                          const distributed::ProcessGroup& group = {});

// Prepares one dataset of known size, with no holdout. `location` identifies `paths` in messages,
// such as `--data`.
PreparedSet prepare_set(const Strings& paths, const std::string& location,
                        const DataOptions& options, const TokenizerCallbacks& tokenizer);

}  // namespace tandem::data
