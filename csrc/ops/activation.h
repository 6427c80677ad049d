#pragma once

#include <string_view>

namespace jq {

inline constexpr std::string_view kActivationNames[] = {"silu", "gelu_tanh"};  // as in `Activation`

}  // namespace jq
