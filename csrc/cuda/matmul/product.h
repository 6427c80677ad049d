// What a product kernel computes. A product has one part or more, which multiply the same `a` and
// give one output between them. A tile of the output holds the same channels of each part.
#pragma once

#include "core/params/gated.h"

namespace jq::cuda {

struct PlainProduct {
  static constexpr int kParts = 1;
  MatmulParams parts[kParts];
};

// out = activation(parts[0]) * parts[1]
struct GatedProduct {
  static constexpr int kParts = 2;
  MatmulParams parts[kParts];
  Activation activation;
};

}  // namespace jq::cuda
