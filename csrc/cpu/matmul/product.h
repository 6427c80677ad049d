// The dense product, as the ragged one uses it.
#pragma once

#include <string_view>

#include "core/params/gated.h"
#include "core/status.h"

namespace jq::cpu {

// Refuses a forced plan, and an unknown level.
Status check_product(std::string_view plan);

// Roughly what one thread would take.
double nanoseconds(const MatmulParams& params);

// Multiplies on the calling thread alone. With `gated`, `params` is its gate.
void multiply_in_task(const MatmulParams& params, const GatedMatmulParams* gated);

}  // namespace jq::cpu
