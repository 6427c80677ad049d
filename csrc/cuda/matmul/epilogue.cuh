// From a sum to an output element. Every kernel does it here, so that an int8 row gets the same
// bits from all of them.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/matmul/product.h"

namespace jq::cuda {

struct RowScale {
  float scale = 1.0f;
  int32_t zero_point = 0;
};

struct alignas(8) ColumnScale {
  float scale = 1.0f;
  float bias = 0.0f;
};

// These three accept positions past the edge of the output. Block scales are applied in the main
// loop, and count as 1 here.
template <class Product>
__device__ __forceinline__ RowScale row_scale(const Product& product, int row, int expert) {
  const MatmulParams& p = product.parts[0];
  if (row >= p.m || p.block_scaled) return {};
  return {*p.a_scale.at(row, kIsSegmented<Product> ? expert : 0),
          p.a_zero_point.data ? *p.a_zero_point.at(row) : 0};
}

__device__ __forceinline__ ColumnScale column_scale(const MatmulParams& p, int column, int matrix,
                                                    int expert) {
  if (column >= p.n) return {};
  return {p.block_scaled ? 1.0f : *p.b_scale.at(column, matrix),
          p.bias.data ? load_float(p.bias, expert * p.n + column) : 0.0f};
}

__device__ __forceinline__ int32_t column_sum(const MatmulParams& p, int column, int matrix) {
  return p.b_sums.data && column < p.n ? *p.b_sums.at(column, matrix) : 0;
}

__device__ __forceinline__ float remove_zero_point(int32_t sum, RowScale row, int32_t column_sum) {
  return float(sum - int64_t{row.zero_point} * column_sum);
}

__device__ __forceinline__ float finish(float sum, RowScale row, ColumnScale column) {
  return fmaf(__fmul_rn(sum, row.scale), column.scale, column.bias);
}

// Calls `visit` with a value of the type that `dtype` names. The host has checked that it is one.
template <class Visit>
__device__ __forceinline__ auto with_output_type(DType dtype, Visit visit) {
  if (dtype == DType::kBfloat16) return visit(bfloat16{});
  return dtype == DType::kFloat16 ? visit(half{}) : visit(float{});
}

}  // namespace jq::cuda
