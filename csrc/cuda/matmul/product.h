// What a product kernel computes. A product has one part or more, which multiply the same `a` and
// give one output between them. A tile of the output holds the same channels of each part.
#pragma once

#include <type_traits>

#include "core/params/experts.h"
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

// Each expert sums over its own segment of K, into its own matrix of the output. With block scales,
// these are in runs on both sides; so a dense product with such scales is one of these too.
struct SegmentedProduct : PlainProduct {
  int experts;
  Segments segments;
};

// A dense product of a few rows, which each block quantises for itself (few_rows.cuh).
template <class Dense>
struct Quantizing : Dense {};

template <class Product>
inline constexpr bool kQuantizes = false;
template <class Dense>
inline constexpr bool kQuantizes<Quantizing<Dense>> = true;

template <class Product>
inline constexpr bool kIsSegmented = std::is_same_v<Product, SegmentedProduct>;

template <class Product>
inline constexpr bool kIsRagged = false;
template <class Dense>
inline constexpr bool kIsRagged<Ragged<Dense>> = true;

enum class ProductKind { kDense, kRagged, kSegmented };

template <class Product>
inline constexpr ProductKind kKindOf = kIsRagged<Product>      ? ProductKind::kRagged
                                       : kIsSegmented<Product> ? ProductKind::kSegmented
                                                               : ProductKind::kDense;

template <class Product>
int64_t most_tiles_down(const Product& product, int tile_rows) {
  const int64_t m = product.parts[0].m;
  return kIsSegmented<Product> ? product.experts * ceil_div<int64_t>(m, tile_rows)
                               : Schedule::most_tiles(m, product.experts, tile_rows);
}

// The matrix that an expert's tiles are stored in.
template <class Product>
JQ_INLINE Matrix output_of(const Product& product, int expert) {
  Matrix out = product.parts[0].out;
  if constexpr (kIsSegmented<Product>) {
    const int64_t elements = expert * product.parts[0].m * out.stride;
    out.data = static_cast<uint8_t*>(out.data) + elements * size_of(out.dtype);
  }
  return out;
}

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
