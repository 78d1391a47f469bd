#pragma once

#include <string>
#include <utility>
#include <vector>

namespace tandem::data {

// Identifies a training objective. data/objectives builds its examples, and objectives::Objective
// defines its loss.
enum class Objective {
  kAuto,
  kCausal,
  kCompletion,
  kStory,
  kSpanCorruption,
  kPrefix,
  kPairs,
  kMasked,
  kCaptioned,
  kPixels,
  kChat
};

inline const std::vector<std::pair<std::string, Objective>> kObjectiveNames = {
    {"auto", Objective::kAuto},
    {"causal", Objective::kCausal},
    {"completion", Objective::kCompletion},
    {"chat", Objective::kChat},
    {"story", Objective::kStory},
    {"span_corruption", Objective::kSpanCorruption},
    {"prefix_lm", Objective::kPrefix},
    {"pairs", Objective::kPairs},
    {"masked", Objective::kMasked},
    {"captioned", Objective::kCaptioned},
    {"pixels", Objective::kPixels}};

// Returns the objective's name in a recipe.
const std::string& get_objective_name(Objective objective);

// Whether the objective's sequences have a `source` for an encoder.
constexpr bool has_source(Objective objective) {
  return objective == Objective::kSpanCorruption || objective == Objective::kPrefix ||
         objective == Objective::kPairs;
}

constexpr bool reads_images(Objective objective) {
  return objective == Objective::kCaptioned || objective == Objective::kPixels;
}

// Whether it reads records of an input and a target, and not documents.
constexpr bool reads_records(Objective objective) {
  return objective == Objective::kCompletion || objective == Objective::kChat ||
         objective == Objective::kStory || objective == Objective::kPairs ||
         reads_images(objective);
}

}  // namespace tandem::data
