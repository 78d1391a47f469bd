#include "tandem/swarm/transport/certificates.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <ctime>

#include "tandem/swarm/protocol/messages.h"
#include "tandem/swarm/transport/openssl.h"

namespace tandem::swarm {
namespace {

auto make_memory_bio(const std::string& text) {
  return wrap_unique(BIO_new_mem_buf(text.data(), text.size()), BIO_free_all);
}

// The empty password keeps OpenSSL from prompting for one on the terminal.
auto read_private_key(const std::string& pem) {
  return wrap_unique(
      PEM_read_bio_PrivateKey(make_memory_bio(pem).get(), nullptr, nullptr, const_cast<char*>("")),
      EVP_PKEY_free);
}

auto read_certificate(const std::string& pem) {
  return wrap_unique(
      PEM_read_bio_X509(make_memory_bio(pem).get(), nullptr, nullptr, const_cast<char*>("")),
      X509_free);
}

template <typename Write>
std::string write_bio_to_string(const Write& write) {
  const auto memory = wrap_unique(BIO_new(BIO_s_mem()), BIO_free_all);
  check_openssl_result(write(memory.get()) == 1);
  char* text = nullptr;
  const long size = BIO_get_mem_data(memory.get(), &text);
  return {text, text + size};
}

// If `issuer` is null, the certificate is self-signed and may sign others.
Credentials create_credentials(const Credentials* issuer, const std::string& name,
                               double validity_seconds) {
  const auto key = wrap_unique(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free);
  const auto x509 = wrap_unique(X509_new(), X509_free);
  check_openssl_result(key && x509);
  X509* const x = x509.get();
  const auto signer = read_private_key(issuer != nullptr ? issuer->key : "");
  const auto parent = read_certificate(issuer != nullptr ? issuer->certificate : "");
  if (issuer != nullptr && !(signer && parent))
    throw std::runtime_error("the certificate authority is corrupt");
  const auto constraints =
      wrap_unique(X509V3_EXT_conf_nid(nullptr, nullptr, NID_basic_constraints,
                                      issuer != nullptr ? "critical,CA:FALSE" : "critical,CA:TRUE"),
                  X509_EXTENSION_free);
  // The certificate is valid from a day ago, to tolerate clock skew.
  check_openssl_result(
      X509_set_version(x, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(x), generate_secure_random()) == 1 &&
      X509_gmtime_adj(X509_getm_notBefore(x), -kSecondsPerDay) != nullptr &&
      X509_gmtime_adj(X509_getm_notAfter(x), static_cast<long>(validity_seconds)) != nullptr &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(x), "CN", MBSTRING_ASC,
                                 as_uint8_pointer(name), -1, -1, 0) == 1 &&
      X509_set_issuer_name(x, X509_get_subject_name(parent ? parent.get() : x)) == 1 &&
      X509_set_pubkey(x, key.get()) == 1 && X509_add_ext(x, constraints.get(), -1) == 1 &&
      X509_sign(x, signer ? signer.get() : key.get(), nullptr) > 0);
  const std::string certificate =
      write_bio_to_string([&](BIO* out) { return PEM_write_bio_X509(out, x); });
  return {issuer != nullptr ? issuer->certificate : certificate, certificate,
          write_bio_to_string([&](BIO* out) {
            return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

std::string add_signature_domain(std::string_view purpose, std::string_view bytes) {
  return "tandem " + std::string(purpose) + '\n' + std::string(bytes);
}

}  // namespace

Credentials create_authority() {
  return create_credentials(nullptr, "Tandem swarm", 100.0 * 365 * kSecondsPerDay);
}

Credentials issue_certificate(const Credentials& authority, const std::string& name,
                              double validity_seconds) {
  return create_credentials(&authority, name, validity_seconds);
}

bool CertificateSubject::is_expired() const { return std::time(nullptr) >= expiry_time; }

std::optional<CertificateSubject> read_verified_subject(const std::string& certificate,
                                                        const std::string& authority) {
  const auto leaf = read_certificate(certificate), root = read_certificate(authority);
  if (!leaf || !root || X509_verify(leaf.get(), X509_get0_pubkey(root.get())) != 1)
    return std::nullopt;
  char name[128] = {};
  X509_NAME_get_text_by_NID(X509_get_subject_name(leaf.get()), NID_commonName, name, sizeof(name));
  std::tm end{};
  if (!is_valid_peer_name(name) || ASN1_TIME_to_tm(X509_get0_notAfter(leaf.get()), &end) != 1) {
    return std::nullopt;
  }
  return CertificateSubject{name, timegm(&end)};
}

std::string sign_bytes(const std::string& key, std::string_view purpose, std::string_view bytes) {
  const auto signer = read_private_key(key);
  const auto context = wrap_unique(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  const std::string text = add_signature_domain(purpose, bytes);
  std::string signature(64, '\0');
  size_t size = signature.size();
  const bool is_signed =
      signer && EVP_DigestSignInit(context.get(), nullptr, nullptr, nullptr, signer.get()) == 1 &&
      EVP_DigestSign(context.get(), as_uint8_pointer(signature), &size, as_uint8_pointer(text),
                     text.size()) == 1;
  return is_signed ? signature : "";
}

bool verify_signature(const std::string& certificate, std::string_view purpose,
                      std::string_view bytes, std::string_view signature) {
  const auto signer = read_certificate(certificate);
  const auto context = wrap_unique(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  const std::string text = add_signature_domain(purpose, bytes);
  return signer &&
         EVP_DigestVerifyInit(context.get(), nullptr, nullptr, nullptr,
                              X509_get0_pubkey(signer.get())) == 1 &&
         EVP_DigestVerify(context.get(), as_uint8_pointer(signature), signature.size(),
                          as_uint8_pointer(text), text.size()) == 1;
}

}  // namespace tandem::swarm
