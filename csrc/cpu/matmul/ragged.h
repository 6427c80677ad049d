// Products whose groups of rows each meet their own expert.
#pragma once

#include <span>

#include "core/params/gated.h"
#include "cpu/threads.h"

namespace jq::cpu {

// Expert e has the rows from `bounds[e]` up to `bounds[e + 1]`. No other row is read or written.
// With `gated`, `params` is its gate.
void multiply_groups(const MatmulParams& params, const GatedMatmulParams* gated,
                     std::span<const int64_t> bounds, Threading threading);

}  // namespace jq::cpu
