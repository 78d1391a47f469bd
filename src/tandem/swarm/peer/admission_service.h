// The admission service, which issues invitations to allowlisted Hugging Face accounts.
#pragma once

#include "tandem/io/file.h"

namespace tandem::swarm {

struct AdmissionServiceOptions {
  io::Path admin_directory, allowlist_path;  // the allowlist has one account per line
  std::string listen, announce;
  double validity_days;
};

// Writes the admission token into `options.admin_directory`, and serves until a stop signal is
// received.
void serve_admissions(const AdmissionServiceOptions& options);

}  // namespace tandem::swarm
