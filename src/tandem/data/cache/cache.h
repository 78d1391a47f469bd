#pragma once

#include <memory>
#include <span>

#include "tandem/data/cache/token_store.h"
#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/options.h"
#include "tandem/data/sources/sources.h"
#include "tandem/distributed/collective_errors.h"

namespace tandem::data {

// Returns the token store of `sources`, which must have been fetched. Builds it unless the cache
// has a valid store for the same content, options and tokenizer. The ranks of `group` build it
// together; any other process that needs the same store waits.
std::shared_ptr<const TokenStore> get_or_build_store(std::span<const Source> sources,
                                                     const DataOptions& options,
                                                     const TokenizerCallbacks& tokenizer,
                                                     const distributed::ProcessGroup& group);

}  // namespace tandem::data
