#include "tandem/swarm/transport/address_book.h"

#include <fcntl.h>

#include <algorithm>

#include "tandem/io/remote.h"
#include "tandem/swarm/protocol/wire.h"

namespace tandem::swarm {
namespace {

io::Path get_address_book_path(const std::string& swarm_id) {
  return io::get_cache_directory("swarms") / (swarm_id + ".peers");
}

}  // namespace

void AddressBook::merge(const AddressBook& other) {
  for (const std::string& address : other.addresses) {
    if (!std::ranges::contains(addresses, address)) addresses.push_back(address);
  }
  for (const Revocation& revocation : other.revocations) {
    if (!std::ranges::contains(revocations, revocation.name, &Revocation::name))
      revocations.push_back(revocation);
  }
}

AddressBook load_address_book(const std::string& swarm_id) try {
  const io::Path file = get_address_book_path(swarm_id);
  return exists(file) ? wire::decode<AddressBook>(Blob(io::read_file(file))) : AddressBook();
} catch (const ParseError&) {
  return {};
}

void save_address_book(const std::string& swarm_id, const AddressBook& address_book) {
  const io::Path file = get_address_book_path(swarm_id);
  io::File lock(file.string() + ".lock", O_RDWR | O_CREAT);
  lock.lock(/*wait=*/true);
  AddressBook merged = address_book;
  merged.merge({.revocations = load_address_book(swarm_id).revocations});
  io::write_file(file, wire::encode(merged));
}

}  // namespace tandem::swarm
