#include "tandem/data/sources/splits.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::data {

std::optional<Split> find_split_keyword(std::string_view relative_path) {
  constexpr std::pair<std::string_view, Split> kKeywords[] = {
      {"train", Split::kTrain},    {"training", Split::kTrain}, {"validation", Split::kValid},
      {"valid", Split::kValid},    {"val", Split::kValid},      {"dev", Split::kValid},
      {"test", Split::kTest},      {"testing", Split::kTest},   {"eval", Split::kTest},
      {"evaluation", Split::kTest}};
  for (size_t start = 0, end = 0; start < relative_path.size(); start = end + 1) {
    end = std::min(relative_path.size(), relative_path.find_first_of("/-._ 0123456789", start));
    for (const auto& [keyword, split] : kKeywords) {
      if (equals_ignore_case(relative_path.substr(start, end - start), keyword)) return split;
    }
  }
  return std::nullopt;
}

std::optional<Split> choose_split(Split requested,
                                  std::span<const std::optional<Split>> available) {
  for (const Split split : {requested, Split::kTest, Split::kTrain}) {
    if (std::ranges::contains(available, std::optional(split))) return split;
    if (requested == Split::kTrain) break;
  }
  return std::nullopt;
}

bool is_dataset_metadata(const io::Path& path, bool has_arrow_sibling) {
  const std::string name = path.filename();
  return name == "dataset_info.json" || name == "dataset_infos.json" ||
         name == "dataset_dict.json" || (has_arrow_sibling && name == "state.json") ||
         (name.starts_with("cache-") && name.ends_with(".arrow"));
}

std::vector<io::Path> find_saved_dataset_files(const io::Path& directory) {
  const io::Path state_path = directory / "state.json";
  if (!exists(state_path) || !exists(directory / "dataset_info.json")) return {};
  std::vector<io::Path> paths;
  try {
    const nlohmann::json state = io::read_json(state_path);
    for (const nlohmann::json& file : state.at("_data_files")) {
      paths.push_back(directory / io::Path(file.at("filename").get<std::string>()).filename());
    }
  } catch (const nlohmann::json::exception&) {
    throw UserError("{} has no valid `_data_files`; save the data set again", state_path.string());
  }
  for (const io::Path& path : paths) {
    if (!exists(path))
      throw UserError("{} lists {}, which is missing", state_path.string(), path.string());
  }
  return paths;
}

}  // namespace tandem::data
