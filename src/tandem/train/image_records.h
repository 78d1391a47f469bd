#pragma once

#include "tandem/data/options.h"
#include "tandem/models/model.h"

namespace tandem::train {

// Replaces each image directory in the path lists with a cached file of records, which is built if
// it is missing. The records contain codes for a DALL-E, and RGB bytes for a VQGAN. Unreadable
// images are logged and counted.
data::DataOptions resolve_image_directories(data::DataOptions options, const models::Model& model,
                                            runtime::DeviceKind device);

}  // namespace tandem::train
