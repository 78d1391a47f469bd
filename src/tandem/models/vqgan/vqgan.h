#pragma once

#include "tandem/io/file.h"
#include "tandem/models/family.h"

namespace tandem::models::vqgan {

Family make_family();

// See `import_autoencoder`. The config is a .yaml file of taming-transformers' log directory.
Config import_taming_checkpoint(const io::Path& checkpoint, NamedTensors& weights);

}  // namespace tandem::models::vqgan
