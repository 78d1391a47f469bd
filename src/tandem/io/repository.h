#pragma once

#include <memory>
#include <optional>
#include <string>

#include "tandem/core/error.h"
#include "tandem/io/file.h"

namespace tandem::io {

class HubModel;

// The files of a model or tokenizer: a local directory, or one commit of a Hugging Face repository,
// accessed through the cache that Hugging Face's own clients use. Copies share the resolved commit
// and the lookup results, so pass a copy instead of opening the same name again.
class Repository {
 public:
  // `name` is a directory, or a hub id such as `openai-community/gpt2` with an optional
  // `@revision`.
  explicit Repository(std::string name);

  // The local path of `file`, downloaded if necessary; nullopt if the repository has no such file.
  std::optional<Path> find(const std::string& file) const;
  // Like `find`, but throws UserError if `file` is missing.
  Path get(const std::string& file) const;
  // The error for files that `find` did not find; it says so if only the cache was searched.
  UserError make_not_found_error(const std::string& files) const;

  const std::string& name() const { return name_; }

 private:
  std::string name_;
  std::shared_ptr<HubModel> hub_;  // Null for a local directory.
};

}  // namespace tandem::io
