#pragma once

#include "tandem/models/family.h"

namespace tandem::models::dalle {

Family make_family();

}  // namespace tandem::models::dalle
