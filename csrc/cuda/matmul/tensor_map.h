// The descriptors through which TMA, Hopper's copy engine, sees an array. Boxes are 128 bytes wide
// and land in shared memory with the 128-byte swizzle that wgmma reads. Loads past an edge give
// zeros.
#pragma once

#include <cuda.h>

#include "core/params/matmul.h"
#include "core/status.h"

namespace jq::cuda {

// Both are indexed by (k, row, matrix).
Status map_activations(const MatmulParams& params, int box_rows, CUtensorMap& map);
Status map_weight(const MatmulParams& params, int experts, int box_rows, CUtensorMap& map);

}  // namespace jq::cuda
