#include "tandem/io/digest.h"

#if TANDEM_CURL
#include <openssl/evp.h>

#include <format>
#include <memory>
#include <span>

#include "tandem/io/decompressing_reader.h"
#endif

namespace tandem::io {

#if TANDEM_CURL
namespace {

// The hexadecimal digest of `prefix` followed by the file's content.
std::string compute_digest(const EVP_MD* algorithm, std::string prefix, const Path& path) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  bool is_ok = EVP_DigestInit_ex(context.get(), algorithm, nullptr) == 1;
  DecompressingReader input(path, Compression::kNone);
  for (std::string block = std::move(prefix); input.append_to(block, 1 << 20) > 0 || !block.empty();
       block.clear()) {
    is_ok = is_ok && EVP_DigestUpdate(context.get(), block.data(), block.size()) == 1;
  }
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned size = 0;
  if (!is_ok || EVP_DigestFinal_ex(context.get(), digest, &size) != 1) {
    throw std::runtime_error("OpenSSL cannot compute the digest of " + path.string());
  }
  std::string hex;
  for (const unsigned char byte : std::span(digest, size)) hex += std::format("{:02x}", byte);
  return hex;
}

}  // namespace

bool matches_hub_etag(const Path& path, const std::string& etag) {
  const bool is_hex = etag.find_first_not_of("0123456789abcdef") == std::string::npos;
  if (!is_hex || (etag.size() != 40 && etag.size() != 64)) return true;
  const EVP_MD* algorithm = etag.size() == 40 ? EVP_sha1() : EVP_sha256();
  const std::string git_header = std::format("blob {}", file_size(path)) + '\0';
  return compute_digest(algorithm, "", path) == etag ||
         compute_digest(algorithm, git_header, path) == etag;
}
#else
// This build downloads nothing.
bool matches_hub_etag(const Path&, const std::string&) { return true; }
#endif

}  // namespace tandem::io
