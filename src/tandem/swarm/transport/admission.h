// A single request and response between an unauthenticated client and the admission service. Only
// the owner of the service's secret can decrypt the request, and only the client the response.
#pragma once

#include "tandem/swarm/transport/certificates.h"
#include "tandem/swarm/transport/channel.h"

namespace tandem::swarm {

// Handles one request at a time, until `should_stop` returns true.
void serve_admission_requests(
    const std::string& address, const Credentials& credentials, const Channel::Secret& secret,
    const std::function<std::string(std::string_view request)>& handle_request,
    const std::function<bool()>& should_stop);

// Throws UserError if there is no response.
std::string send_admission_request(const std::string& address, const std::string& authority,
                                   const Digest& service_key, std::string_view request);

}  // namespace tandem::swarm
