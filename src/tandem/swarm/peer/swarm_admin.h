// Administers a swarm from its admin directory, which contains the certificate authority's key.
#pragma once

#include "tandem/swarm/peer/invitation.h"
#include "tandem/train/config/recipe.h"

namespace tandem::swarm {

class SwarmAdmin {
 public:
  // Validates `recipe` and its data, and creates `admin_directory`.
  static void create_swarm(const io::Path& admin_directory, train::Recipe recipe);
  explicit SwarmAdmin(const io::Path& admin_directory);

  // Returns the recipe of the administrator's own peer, which has the initial weights.
  train::Recipe make_host_recipe(const Strings& overrides) const;

  Invitation create_invitation(const std::string& name, double validity_days) const;
  // Returns whether a live peer has acknowledged the revocation.
  bool revoke(const std::string& name);

  // For the admission service.
  Invitation make_admission_token(const std::string& address) const;
  Channel::Secret derive_service_secret() const;
  const Credentials& credentials() const { return host_invitation_.credentials; }

 private:
  AddressBook get_address_book() const;

  io::Path admin_directory_;
  Invitation host_invitation_;
  Credentials authority_;
};

}  // namespace tandem::swarm
