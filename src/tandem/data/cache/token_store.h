// The file that stores a tokenized corpus, in native byte order:
//   tokens     2 bytes each, or 4 for a vocabulary of over 65,536; every document's last is the
//              EOS token; zeros follow up to a multiple of 8 bytes
//   ends       for each document, 8 bytes: the index one past its last token
//   trailer    the counts, a hash of the content, and the format's name and version
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tandem/io/file.h"
#include "tandem/io/hash.h"

namespace tandem::data {

// Changes with the layout, and with any change to the tokens that a given file yields.
constexpr int64_t kStoreVersion = 1;

class TokenStore {
 public:
  // Returns null if the file is missing, corrupt, or of another version.
  static std::shared_ptr<const TokenStore> open(const io::Path& path);

  int64_t token_count() const { return trailer_.token_count; }
  int64_t empty_document_count() const { return trailer_.empty_document_count; }
  std::span<const int64_t> document_ends() const;
  // A hash of the tokens and of where the documents end.
  std::string fingerprint() const;

  void append_tokens(int64_t begin, int64_t count, std::vector<int32_t>& ids) const;

 private:
  friend class TokenStoreWriter;

  struct Trailer {
    int64_t token_count = 0, document_count = 0, empty_document_count = 0, token_size = 0;
    char fingerprint[32] = {};
    char format[8] = {'t', 'a', 'n', 'd', 'e', 'm', 't', 's'};
    int64_t version = kStoreVersion;

    int64_t get_ends_offset() const { return (token_count * token_size + 7) / 8 * 8; }
  };

  explicit TokenStore(const io::Path& path) : file_(path) {}
  bool read_trailer();

  io::MappedFile file_;
  Trailer trailer_;
};

// Writes a store to a temporary file, and renames it to `path` once it is complete. Only one writer
// at a time may use a path.
class TokenStoreWriter {
 public:
  TokenStoreWriter(io::Path path, int32_t vocab_size);
  ~TokenStoreWriter();

  // `ends` are the indexes in `ids` at which documents end.
  void append(std::span<const int32_t> ids, std::span<const int64_t> ends);
  void finish(int64_t empty_document_count);

 private:
  io::Path path_, tokens_path_, ends_path_;
  io::File tokens_file_, ends_file_;
  io::Hash tokens_hash_, ends_hash_;
  TokenStore::Trailer trailer_;
};

}  // namespace tandem::data
