// state.json: a checkpoint's format number, its files' checksums and the run's state.
#pragma once

#include <map>
#include <optional>
#include <string>

#include <nlohmann/json.hpp>

#include "tandem/io/repository.h"
#include "tandem/io/run_files.h"

namespace tandem::checkpoint {

constexpr auto kStateFile = "state.json";
// The manifest of a LoRA run's base directory.
constexpr auto kBaseManifestFile = "base.json";

// File names, each with its io::Hash.
using Checksums = std::map<std::string, std::string>;

enum class Format {
  kSingleFile = 1,
  kSharded = 2,  // format 1 with its tensors in one file per rank
  kAdapter = 3,  // a PEFT adapter, whose frozen weights are in the manifest's `base` directory
};

// Adds the format number and the manifest's own checksum.
void write_manifest(const io::Path& file, Format format, nlohmann::json manifest);

struct Verification {
  nlohmann::json manifest;
  std::optional<std::string> error;
};
// Checks the manifest `name` in `directory`, and the files that it lists. Missing files whose names
// start with a non-empty `optional_prefix` are no error. Throws UserError for a newer format.
Verification verify_manifest(const io::Path& directory, const std::string& name,
                             std::string_view optional_prefix = "");

// The unverified manifest of a checkpoint; null for any other repository.
nlohmann::json read_manifest(const io::Repository& repository);

// The base directory of a format 3 checkpoint, unless the checkpoint was copied without it.
std::optional<io::Path> find_base_directory(const io::Repository& repository);
// Throws UserError if that directory is corrupt.
void verify_base_directory(const io::Repository& repository);

// Opens a hub id, or the directory of a model, an adapter, a checkpoint or a run. Throws UserError
// if a checkpoint fails its checksums.
io::Repository open_repository(const std::string& name,
                               io::CheckpointChoice choice = io::CheckpointChoice::kAuto);

}  // namespace tandem::checkpoint
