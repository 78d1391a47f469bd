#pragma once

#include "tandem/checkpoint/storage.h"

namespace tandem::train {

// A run's output, a local directory or an object-store prefix, locked against other runs for the
// lifetime of this object. Every rank has one, and only rank 0 writes the run's own files.
class OutputDirectory {
 public:
  // Locks the directory if it exists. Only `create` creates it, so that a rejected recipe leaves
  // nothing behind. Throws UserError if a run would overwrite unrelated files in it.
  OutputDirectory(const std::string& location, const distributed::ProcessGroup& world);

  // With `restart`, first moves the previous run's files into a new `previous-N` subdirectory.
  void create(const std::string& recipe, bool restart);

  checkpoint::Storage& storage() const { return *storage_; }

  static constexpr auto kModel = "model", kAdapter = "adapter";

 private:
  Strings list_run_files() const;
  void validate_shared_access(bool exists) const;

  distributed::ProcessGroup world_;
  std::unique_ptr<checkpoint::Storage> storage_;
  bool is_locked_ = false;
};

}  // namespace tandem::train
