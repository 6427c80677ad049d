// What a product kernel computes. A product has one part or more, which multiply the same `a` and
// give one output between them. A tile of the output holds the same channels of each part.
#pragma once

#include "core/params/gated.h"
#include "cuda/matmul/schedule.h"

namespace jq::cuda {

struct PlainProduct {
  static constexpr int kParts = 1, experts = 1;
  MatmulParams parts[kParts];
};

// out = activation(parts[0]) * parts[1]
struct GatedProduct {
  static constexpr int kParts = 2, experts = 1;
  MatmulParams parts[kParts];
  Activation activation;
};

// Either of those, with a matrix for each expert in every layer of the weight.
template <class Dense>
struct Ragged : Dense {
  int experts;
  Schedule schedule;
  bool copied[Dense::kParts];  // whether a part's `b` is a copy that holds only the layer in use
};

template <class Product>
inline constexpr bool kIsRagged = false;
template <class Dense>
inline constexpr bool kIsRagged<Ragged<Dense>> = true;

// The matrix that a tile multiplies with. A dense product has only expert 0.
struct MatrixChoice {
  int layer, expert;

  // Its place in the tables of scales and sums.
  template <class Product>
  JQ_INLINE int in_tables(const Product& product) const {
    return layer * product.experts + expert;
  }

  template <class Product>
  JQ_INLINE int in_weight(const Product& product, int part) const {
    if (!product.parts[part].b_matrix_stride) return 0;
    if constexpr (kIsRagged<Product>) {
      if (product.copied[part]) return expert;
    }
    return in_tables(product);
  }
};

}  // namespace jq::cuda
