// Which instructions the kernels may use.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace jq::cpu {

// Those past `kAvx2` use oneDNN.
enum class Level : uint8_t { kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kAvx512Bf16, kAmx };

// The best that this processor and this build have, unless JAXQUANT_CPU_LEVEL names a lower one.
Level level();

// Refuses a JAXQUANT_CPU_LEVEL that names no level.
Status check_level();

const Kernels& kernels();

// The name of the level in use, after those of all lower ones.
std::vector<std::string> level_names();

// Says which kernels the level in use gives.
std::string describe();

}  // namespace jq::cpu
