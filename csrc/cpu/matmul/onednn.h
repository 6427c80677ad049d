// Products by oneDNN. Only a build with JQ_WITH_ONEDNN defines these functions.
#pragma once

#include "cpu/level.h"
#include "cpu/matmul/engine.h"

namespace jq::cpu::onednn {

// Holds oneDNN to `limit`, and returns the level that it can serve. Call this first, and once.
Level start(Level limit);

std::string version();

// Null for a product that the vector kernels do better.
std::unique_ptr<Engine> make_engine(const MatmulParams& params, int threads);

// How many sets of primitives are cached.
int64_t cached();

}  // namespace jq::cpu::onednn
