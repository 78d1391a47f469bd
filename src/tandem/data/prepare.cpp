#include "tandem/data/prepare.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/cache/file_list.h"
#include "tandem/data/objectives/objectives.h"
#include "tandem/data/sampling/holdout.h"
#include "tandem/data/sampling/mixture.h"
#include "tandem/data/sampling/streaming_dataset.h"

namespace tandem::data {
namespace {

using PreparedSets = std::map<std::string, PreparedSet>;

// The inputs of `build_dataset`. Datasets keep them to repack their tokens at another sequence
// length.
struct BuildSettings {
  DataOptions options;
  TokenizerCallbacks tokenizer;
};
using SharedBuildSettings = std::shared_ptr<const BuildSettings>;

PreparedSet make_prepared_set(Dataset dataset, const FileList& list, const DataOptions& options) {
  return {std::move(dataset), std::ssize(list.sources.files), list.sources.skip_counts,
          list.get_documents_per_record(options) > 0};
}

// The dataset may be empty.
Dataset::Builder make_dataset_builder(const TokenRange& tokens, const FileList& list,
                                      const SharedBuildSettings& settings) {
  return [tokens, token_input = list.token_input, settings](int64_t length) {
    DataOptions options = settings->options;
    options.length = length;
    return build_dataset(tokens, token_input, options, settings->tokenizer);
  };
}

PreparedSet make_set(const TokenRange& tokens, const FileList& list,
                     const SharedBuildSettings& settings) {
  const auto& files = list.sources.files;
  const auto build_non_empty = [build = make_dataset_builder(tokens, list, settings),
                                location = list.location,
                                files = files.size() == 1 ? files[0].name() + " contains"
                                                          : format_integer(std::ssize(files)) +
                                                                " files contain"](int64_t length) {
    auto sequences = build(length);
    const DatasetCounts counts = sequences->get_counts();
    if (counts.sequence_count > 0) return sequences;
    if (counts.dropped_too_long_count + counts.no_target_count == 0) {
      throw UserError("{}: there is nothing to predict, since {} no text; use other files",
                      location, files);
    }
    throw UserError(
        "{}: there is nothing to predict, since {} no example with a target that fits in a "
        "sequence of length {}; raise data.length, or use other files",
        location, files, length);
  };
  return make_prepared_set({build_non_empty, settings->options.length.value()}, list,
                           settings->options);
}

PreparedSet open_set(FileList list, const SharedBuildSettings& settings,
                     const distributed::ProcessGroup& group) {
  const TokenRange tokens = list.open(settings->options, settings->tokenizer, group);
  return make_set(tokens, list, settings);
}

// Prepared in two steps, since a mixture's sets exclude each other's holdouts.
class TrainingSet {
 public:
  TrainingSet(FileList list, std::string holdout_name, SharedBuildSettings settings,
              const distributed::ProcessGroup& group, PreparedSets& validation,
              std::shared_ptr<HoldoutIndex> holdout_index)
      : list_(std::move(list)),
        holdout_name_(std::move(holdout_name)),
        settings_(std::move(settings)),
        options_(settings_->options),
        group_(group),
        validation_(validation),
        holdout_index_(std::move(holdout_index)) {}

  // Tokenizes the files that are not read during training, and adds their holdout to `validation`.
  // Of several files, each remote one is a shard. The local files together are the last shard, or
  // else the last remote file is, if a holdout needs it.
  void open() {
    opened_list_ = list_;
    auto& files = opened_list_.sources.files;
    if (files.size() > 1 && std::ranges::any_of(files, is_remote)) {
      const auto local = std::ranges::stable_partition(files, is_remote);
      const auto shards_end =
          local.empty() && get_holdout_fraction(options_) > 0 ? files.end() - 1 : local.begin();
      remote_shards_.assign(files.begin(), shards_end);
      files.erase(files.begin(), shards_end);
      if (files.empty()) return;
    }
    tokens_ = opened_list_.open(options_, settings_->tokenizer, group_);
    if (get_holdout_fraction(options_) > 0) create_holdout(*tokens_, opened_list_);
  }

  PreparedSet finish() const {
    if (remote_shards_.empty()) return make_set(get_training_tokens(), opened_list_, settings_);
    std::vector<Shard> shards;
    shards.reserve(remote_shards_.size() + 1);
    for (const Source& file : remote_shards_) shards.push_back(make_remote_shard(file));
    if (tokens_) {
      const TokenRange tokens = get_training_tokens();
      shards.push_back({tokens.compute_fingerprint(),
                        [build = make_dataset_builder(tokens, opened_list_, settings_)](
                            int64_t length, const std::stop_token&) { return build(length); }});
    }
    const auto build = std::bind_front(make_streaming_dataset, std::move(shards), list_.location);
    return make_prepared_set({build, options_.length.value()}, list_, options_);
  }

 private:
  static bool is_remote(const Source& file) { return file.remote.has_value(); }

  TokenRange get_training_tokens() const {
    TokenRange tokens = holdout_index_->exclude_holdouts(
        holdout_name_, *tokens_, opened_list_.get_documents_per_record(options_), holdout_);
    if (tokens.document_count() > 0 || tokens_->document_count() == 0 || !remote_shards_.empty())
      return tokens;
    throw UserError(
        "{}: all of its data is also in another set's holdout; set data.validation, or "
        "data.holdout=0",
        list_.location);
  }

  void create_holdout(const TokenRange& tokens, const FileList& list) {
    if (list.split.validation && !options_.holdout) {
      FileList validation_list =
          FileList::resolve({*list.split.validation}, list.location, options_, Split::kValid);
      if (add_validation_set(validation_list.open(options_, settings_->tokenizer, group_),
                             validation_list))
        return;
    }
    holdout_ = select_holdout(tokens, list.get_documents_per_record(options_), options_);
    if (!add_validation_set(tokens.select(holdout_), list)) {
      holdout_.clear();
      spdlog::warn("{} is too small to hold any of it out for validation", list.location);
    } else if (options_.mixture.size() > 1 && !options_.is_legacy()) {
      holdout_index_->add(holdout_name_, tokens, list.get_documents_per_record(options_), holdout_);
    }
  }

  // Adds `holdout_tokens` to the validation sets. Returns false, and adds nothing, if they yield no
  // sequence.
  bool add_validation_set(const TokenRange& holdout_tokens, const FileList& list) {
    const Dataset set(make_dataset_builder(holdout_tokens, list, settings_),
                      options_.length.value());
    if (set.get_sequence_count() == 0) return false;
    validation_.emplace(holdout_name_,
                        PreparedSet{set, 0, {}, list.get_documents_per_record(options_) > 0});
    return true;
  }

  Shard make_remote_shard(const Source& file) const {
    const auto open = [file, location = list_.location, settings = settings_,
                       holdout_name = holdout_name_, holdout_index = holdout_index_,
                       reported = std::make_shared<std::once_flag>()](int64_t length,
                                                                      const std::stop_token& stop) {
      FileList list{location, {{file}}};
      const TokenRange all_tokens =
          list.open(settings->options, settings->tokenizer, distributed::ProcessGroup(), stop);
      const TokenRange tokens = holdout_index->exclude_holdouts(
          holdout_name, all_tokens, list.get_documents_per_record(settings->options));
      const PreparedSet set = make_prepared_set(
          {make_dataset_builder(tokens, list, settings), length}, list, settings->options);
      std::call_once(*reported, [&] {
        spdlog::info("{}: {}", file.name(), set.format_summary());
        set.log_truncation_warning(file.name());
      });
      return set.dataset.sequences();
    };
    return {file.remote.value().fingerprint, open};
  }

  FileList list_;
  std::string holdout_name_;
  SharedBuildSettings settings_;
  const DataOptions& options_;
  const distributed::ProcessGroup& group_;
  PreparedSets& validation_;
  std::shared_ptr<HoldoutIndex> holdout_index_;

  std::vector<Source> remote_shards_;
  // The other files, their tokens, and the spans of those that are held out.
  FileList opened_list_;
  std::optional<TokenRange> tokens_;
  std::vector<TokenSpan> holdout_;
};

PreparedSet make_mixture(const PreparedSets& sets, const DataOptions& options) {
  const auto build = [sets, weights = options.weights](int64_t length) {
    std::vector<MixtureComponent> components;
    for (const auto& [name, set] : sets) {
      components.push_back(
          {name, weights.at(name), set.dataset.with_sequence_length(length).sequences()});
    }
    return make_mixture_dataset(std::move(components));
  };
  double total_weight = 0;
  for (const auto& [name, weight] : options.weights) total_weight += weight;
  PreparedSet mixture{{build, options.length.value()}};
  for (const auto& [name, set] : sets) {
    mixture.components.emplace_back(std::format("{}, {:.3g}% of the sequences", name,
                                                100 * options.weights.at(name) / total_weight),
                                    set);
  }
  return mixture;
}

std::string get_file_identity(const Source& file) {
  return file.remote ? file.remote->fingerprint : std::filesystem::canonical(file.path).string();
}

// Removes from `train` the validation files that a directory or glob brought in, unless none would
// remain, and warns of those that stay. `validation_lists` maps a file's identity to its list.
void exclude_validation_files(
    FileList& train, const std::unordered_map<std::string, const FileList*>& validation_lists,
    const DataOptions& options) {
  if (validation_lists.empty()) return;
  std::vector<Source>& files = train.sources.files;
  std::vector<const FileList*> overlaps;
  std::vector<Source> kept_files;
  for (const Source& file : files) {
    const auto found = validation_lists.find(get_file_identity(file));
    const bool is_shared = found != validation_lists.end() &&
                           found->second->split.begin_fraction == train.split.begin_fraction;
    overlaps.push_back(is_shared ? found->second : nullptr);
    if (!is_shared || !file.is_discovered || options.is_legacy()) kept_files.push_back(file);
  }
  const bool excludes = !kept_files.empty() && kept_files.size() < files.size();
  std::unordered_set<const FileList*> reported;
  for (size_t i = 0; i < files.size(); ++i) {
    if (overlaps[i] == nullptr || (excludes && files[i].is_discovered) ||
        !reported.insert(overlaps[i]).second)
      continue;
    spdlog::warn("{}: {} is also in {}, so its loss will be too low", overlaps[i]->location,
                 files[i].name(), train.location);
  }
  if (!excludes) return;
  train.sources.skip_counts.other_split_files += std::ssize(files) - std::ssize(kept_files);
  files = std::move(kept_files);
}

// Without the lists of paths, since the options are copied for each set and length.
SharedBuildSettings make_settings(DataOptions options, const TokenizerCallbacks& tokenizer) {
  options.use_default_holdout = options.use_default_holdout.value_or(options.validation.empty());
  options.for_each_path_list([](const std::string&, Strings& paths) { paths.clear(); });
  return std::make_shared<BuildSettings>(std::move(options), tokenizer);
}

PreparedData prepare_sets(const DataOptions& options, const TokenizerCallbacks& tokenizer,
                          const distributed::ProcessGroup& group) {
  validate_options(options);
  const SharedBuildSettings settings = make_settings(options, tokenizer);
  const bool is_mixture = !options.mixture.empty();
  const auto get_holdout_name = [&](const std::string& name) {
    return is_mixture ? "holdout_" + name : "holdout";
  };
  std::map<std::string, FileList> lists;
  for (const auto& [name, paths] :
       is_mixture ? options.mixture : NamedStrings{{"", options.train}}) {
    if (options.holdout > 0 && options.validation.contains(get_holdout_name(name))) {
      throw UserError(
          "data.validation.{} has the name of a split that data.holdout makes; rename it",
          get_holdout_name(name));
    }
    lists.emplace(name, FileList::resolve(paths, is_mixture ? "data.mixture." + name : "data.train",
                                          options, Split::kTrain));
  }

  std::map<std::string, FileList> validation_lists;
  std::unordered_map<std::string, const FileList*> lists_by_file;
  for (const auto& [name, paths] : options.validation) {
    const FileList& list = validation_lists[name] =
        FileList::resolve(paths, "data.validation." + name, options, Split::kValid);
    for (const Source& file : list.sources.files)
      lists_by_file.emplace(get_file_identity(file), &list);
  }
  for (auto& [name, list] : lists) exclude_validation_files(list, lists_by_file, options);

  // The validation sets are small, so opening them first reports their errors before the training
  // data is tokenized.
  PreparedSets validation, train;
  for (auto& [name, list] : validation_lists)
    validation.emplace(name, open_set(std::move(list), settings, group));
  const auto holdout_index = std::make_shared<HoldoutIndex>();
  std::map<std::string, TrainingSet> training_sets;
  for (auto& [name, list] : lists) {
    training_sets
        .try_emplace(name, std::move(list), get_holdout_name(name), settings, group, validation,
                     holdout_index)
        .first->second.open();
  }
  for (const auto& [name, set] : training_sets) train.emplace(name, set.finish());
  return {is_mixture ? make_mixture(train, options) : train.at(""), std::move(validation)};
}

}  // namespace

void PreparedSet::set_length(int64_t length) {
  dataset = dataset.with_sequence_length(length);
  for (auto& [name, component] : components) component.set_length(length);
}

PreparedSet prepare_set(const Strings& paths, const std::string& location,
                        const DataOptions& options, const TokenizerCallbacks& tokenizer) {
  validate_options(options);
  return open_set(FileList::resolve(paths, location, options, Split::kValid),
                  make_settings(options, tokenizer), distributed::ProcessGroup());
}

PreparedData prepare_data(const DataOptions& options, const TokenizerCallbacks& tokenizer,
                          const distributed::ProcessGroup& group) {
  std::optional<PreparedData> data;
  distributed::run_collectively(group, [&] { data = prepare_sets(options, tokenizer, group); });
  return std::move(data).value();
}

}  // namespace tandem::data
