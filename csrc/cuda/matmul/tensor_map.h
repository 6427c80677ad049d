// The descriptors through which TMA, Hopper's copy engine, sees an array. Boxes are 128 bytes wide
// and land in shared memory with the 128-byte swizzle that wgmma reads. Loads past an edge give
// zeros, and stores there are dropped.
#pragma once

#include <cuda.h>

#include "core/params/matmul.h"
#include "core/status.h"

namespace jq::cuda {

struct OperandMaps {
  CUtensorMap a, b;  // indexed by (k, row, matrix)
};

Status map_operands(const MatmulParams& params, int a_box_rows, int b_box_rows, OperandMaps& maps);

// For a 16-bit output whose rows are aligned to 16 bytes; indexed by (column, row, 0).
Status map_output(const MatmulParams& params, int box_rows, CUtensorMap& map);

}  // namespace jq::cuda
