#include "tandem/io/repository.h"

#include <system_error>
#include <vector>

#include "tandem/core/strings.h"
#include "tandem/io/hub/hub.h"
#include "tandem/io/hub/hub_api.h"
#include "tandem/io/hub/hub_cache.h"

namespace tandem::io {
namespace {

namespace fs = std::filesystem;

// "'runs/frist' is not a directory (did you mean runs/first?)"
std::string format_not_a_directory(const std::string& name) {
  Path path = expand_home(name);
  if (!path.has_filename()) path = path.parent_path();
  std::vector<std::string> siblings;
  std::error_code ignored;
  for (const auto& entry :
       fs::directory_iterator(path.has_parent_path() ? path.parent_path() : ".", ignored)) {
    if (entry.is_directory(ignored)) siblings.push_back(entry.path().filename());
  }
  const std::string suggestion = find_closest_match(path.filename().string(), siblings);
  if (suggestion.empty()) return std::format("'{}' is not a directory", name);
  return std::format("'{}' is not a directory (did you mean {}?)", name,
                     path.replace_filename(suggestion).string());
}

// The type of what `path` names, following links.
fs::file_type get_file_type(const Path& path) {
  std::error_code error;
  const fs::file_type type = fs::status(path, error).type();
  if (type == fs::file_type::none) {
    throw UserError("cannot open {}: {}", path.string(), error.message());
  }
  return type;
}

}  // namespace

Repository::Repository(std::string name) : name_(std::move(name)) {
  const fs::file_type type = get_file_type(expand_home(name_));
  if (type == fs::file_type::directory) return;
  if (type != fs::file_type::not_found) {
    throw UserError("{} is a file; specify the directory that contains the model's files", name_);
  }
  const size_t at_sign = name_.find('@');
  const std::string id = name_.substr(0, at_sign);
  const std::string revision = at_sign == std::string::npos ? "main" : name_.substr(at_sign + 1);
  if (!is_hub_id(id) || !is_safe_relative_path(revision)) {
    throw UserError("{}, nor a hub id such as openai-community/gpt2 or openai-community/gpt2@main",
                    format_not_a_directory(name_));
  }
  hub_ = std::make_shared<HubModel>(id, revision, format_not_a_directory(name_));
}

std::optional<Path> Repository::find(const std::string& file) const {
  if (!is_safe_relative_path(file)) {
    throw UserError("{} refers to '{}', which is not a plain path inside it", name_, file);
  }
  if (hub_) return hub_->find(file);
  Path path = expand_home(name_) / file;
  if (get_file_type(path) != fs::file_type::not_found) return path;
  if (fs::is_symlink(path)) {
    throw UserError("{} is a broken symbolic link; copy the directory with `cp -rL`",
                    path.string());
  }
  return std::nullopt;
}

Path Repository::get(const std::string& file) const {
  if (auto path = find(file)) return *path;
  throw make_not_found_error(file);
}

UserError Repository::make_not_found_error(const std::string& files) const {
  return hub_ ? hub_->make_not_found_error(files) : UserError("{} has no {}", name_, files);
}

}  // namespace tandem::io
