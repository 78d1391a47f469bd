// DALL-E's token positions: a segment is the text, followed by the cells of a square grid in
// row-major order.
#pragma once

#include "tandem/ops/ops.h"
#include "tandem/ops/token_shift.h"

namespace tandem::models::dalle {

// A third of each head encodes the text position, a third the row and a third the column. Values
// are also rotated.
ops::Rope make_rope(const ops::VarlenLayout& layout, int64_t grid_size, int64_t head_size);

// A text token gets half its channels from the previous token. A cell gets a quarter from the cell
// above, and a quarter from the cell to its left. With `is_decoding`, each segment has one new
// cell, and the input is the last `grid_size` steps of all segments followed by the current step.
ops::TokenShift make_shift(const ops::VarlenLayout& layout, int64_t grid_size, bool is_decoding);

}  // namespace tandem::models::dalle
