// Products on AMX's tiles. Only a build with JQ_WITH_ONEDNN defines this function, since oneDNN is
// what finds AMX and asks the system for its use.
#pragma once

#include <memory>

#include "cpu/matmul/engine.h"

namespace jq::cpu::amx {

// Null without AMX, and for a product that is left to the vector kernels or to oneDNN.
std::unique_ptr<Engine> make_engine(const MatmulParams& params, bool packed, int threads);

}  // namespace jq::cpu::amx
