// Helpers common to all requests to the Hugging Face hub.
#pragma once

#include <string>
#include <string_view>

#include "tandem/io/http/http.h"

namespace tandem::io {

// Whether `id` has the form `name` or `owner/name`, by the hub's rules.
bool is_hub_id(const std::string& id);

bool is_hub_offline();

// Without a trailing slash.
std::string get_hub_endpoint();

// A request with the user's token. `path` starts with a slash.
HttpRequest make_hub_request(const std::string& path, const char* timeout_variable);

// Shortens the timeout and disables retries, for a request that can fall back to the cache.
void use_short_timeout(HttpRequest& request);

std::string percent_encode(std::string_view text, std::string_view safe_characters);

// `kind` is "model" or "dataset".
std::string get_gating_advice(std::string_view kind);

// Explains an error response without quoting the server, whose text could contain the token. `kind`
// is "model" or "dataset".
std::string format_hub_error(const HttpResponse& response, std::string_view kind,
                             const std::string& revision);

}  // namespace tandem::io
