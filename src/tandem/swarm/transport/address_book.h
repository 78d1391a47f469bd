#pragma once

#include "tandem/core/options.h"
#include "tandem/swarm/transport/keyring.h"

namespace tandem::swarm {

// The peer addresses and revocations that peers gossip and persist.
struct AddressBook {
  Strings addresses;
  std::vector<Revocation> revocations;

  void merge(const AddressBook& other);
  auto fields() { return std::tie(addresses, revocations); }
};

// The address book persists in the cache, so that a peer can rejoin after the initial peers have
// left.
AddressBook load_address_book(const std::string& swarm_id);
void save_address_book(const std::string& swarm_id, const AddressBook& address_book);

}  // namespace tandem::swarm
