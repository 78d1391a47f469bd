#include "tandem/checkpoint/manifest.h"

#include "tandem/core/error.h"
#include "tandem/io/hash.h"
#include "tandem/io/progress_counter.h"

namespace tandem::checkpoint {
namespace {

std::string compute_checksum(const nlohmann::json& manifest) {
  return io::Hash().add(manifest.dump()).to_hex();
}

// Empty for a hub repository, and for a directory whose state.json is another program's. A corrupt
// manifest still has one of the two keys.
std::optional<io::Path> find_manifest(const io::Repository& repository) {
  const io::Path file = io::expand_home(repository.name()) / kStateFile;
  if (!is_regular_file(file)) return std::nullopt;
  const std::string text = io::read_file(file);
  const bool is_manifest = text.contains("\"checksum\"") || text.contains("\"skipped_in_a_row\"");
  return is_manifest ? std::optional(file) : std::nullopt;
}

}  // namespace

void write_manifest(const io::Path& file, Format format, nlohmann::json manifest) {
  manifest["format"] = static_cast<int>(format);
  manifest["checksum"] = compute_checksum(manifest);
  io::write_file(file, manifest.dump(2) + "\n");
}

Verification verify_manifest(const io::Path& directory, const std::string& name,
                             std::string_view optional_prefix) {
  if (!exists(directory / name)) return {.error = name + " is missing"};
  const std::string text = io::read_file(directory / name);
  nlohmann::json manifest;
  try {
    manifest = io::parse_json(text, name);
  } catch (const UserError& error) {
    return {.error = error.what()};
  }
  if (!manifest.is_object()) return {.error = name + " is not a JSON object"};
  if (manifest["format"].is_number() && manifest["format"] > static_cast<int>(Format::kAdapter)) {
    throw UserError("{} has format {}, from a newer Tandem than {}; upgrade to resume it",
                    directory.string(), manifest["format"].dump(), TANDEM_VERSION);
  }
  const nlohmann::json expected = manifest["checksum"];
  manifest.erase("checksum");
  if (expected != compute_checksum(manifest)) return {.error = name + " fails its checksum"};
  for (const auto& [file, hash] : manifest["files"].items()) {
    if (!exists(directory / file)) {
      if (!optional_prefix.empty() && file.starts_with(optional_prefix)) continue;
      return {.error = file + " is missing"};
    }
    if (hash != io::Hash().add(io::MappedFile(directory / file).bytes()).to_hex()) {
      return {.error = file + " fails its checksum"};
    }
    io::report_progress();
  }
  return {.manifest = std::move(manifest)};
}

nlohmann::json read_manifest(const io::Repository& repository) {
  const auto file = find_manifest(repository);
  return file ? io::read_json(*file) : nlohmann::json();
}

std::optional<io::Path> find_base_directory(const io::Repository& repository) {
  const nlohmann::json manifest = read_manifest(repository);
  if (!manifest.contains("base")) return std::nullopt;
  // The run's directory is two levels up, or one from a `best` that was copied with `cp -rL`. A
  // checkpoint that was downloaded from a bucket links to its base itself.
  io::Path parent = canonical(io::expand_home(repository.name()));
  for (int level = 0; level <= 2; ++level, parent = parent.parent_path()) {
    io::Path directory = parent / manifest["base"].get<std::string>();
    if (exists(directory / kBaseManifestFile)) return directory;
  }
  return std::nullopt;
}

void verify_base_directory(const io::Repository& repository) {
  const auto directory = find_base_directory(repository);
  if (!directory) return;
  if (const auto error = verify_manifest(*directory, kBaseManifestFile).error) {
    throw UserError("{} is corrupt: {}. Restore it from a copy", directory->string(), *error);
  }
}

io::Repository open_repository(const std::string& name, io::CheckpointChoice choice) {
  io::Repository repository(io::find_run_model(io::expand_home(name), choice).value_or(name));
  if (const auto file = find_manifest(repository)) {
    if (const auto error = verify_manifest(file->parent_path(), kStateFile, "optimizer").error) {
      throw UserError("{} is corrupt: {}. Use another checkpoint, or restore this one from a copy",
                      repository.name(), *error);
    }
    verify_base_directory(repository);
  }
  return repository;
}

}  // namespace tandem::checkpoint
