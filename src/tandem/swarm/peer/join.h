// Converts an untrusted invitation to a recipe that is safe to run.
#pragma once

#include "tandem/swarm/peer/invitation.h"
#include "tandem/train/config/recipe.h"

namespace tandem::swarm {

// Returns the options that the administrator sets for all peers: no local paths except the data
// lists, and no machine-specific options. Throws UserError for options that a swarm does not
// support.
train::Recipe get_shared_recipe(const train::Recipe& recipe);

// Writes the bundled files into the cache, and returns the recipe that reads them.
train::Recipe unpack_invitation(const Invitation& invitation, const std::string& source);

// Applies a peer's `key.path=value` overrides, and rejects those of swarm-wide options.
void apply_peer_overrides(train::Recipe& recipe, const Strings& overrides);

// Validates `swarm.listen` and `swarm.announce`, and resolves the latter's default.
void resolve_addresses(train::SwarmOptions& options);

// After this call, this process and its ranks download only public data, and send no access token.
void restrict_to_public_downloads();

// Exchanges `admission_token` and the Hugging Face token in `token_file` for an invitation. Returns
// the invitation's path.
io::Path request_invitation(const Invitation& admission_token, const io::Path& token_file);

}  // namespace tandem::swarm
