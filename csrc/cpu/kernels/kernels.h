// The inner loops. They are written once, over the vectors of portable.cc, avx2.cc or avx512.cc.
#pragma once

#include <cstddef>

#include "core/params/gated.h"
#include "core/params/quantize.h"
#include "core/status.h"
#include "cpu/panels.h"

namespace jq::cpu {

// The address of an element, whatever the matrix's dtype.
inline std::byte* address(const Matrix& matrix, int64_t row, int64_t column = 0) {
  return static_cast<std::byte*>(matrix.data) +
         (row * matrix.stride + column) * size_of(matrix.dtype);
}

// The columns from `begin` to `end` of one row, whose groups are `group_columns` wide.
struct RowPart {
  const void* row;  // column 0
  DType dtype;
  int64_t begin, end, group_columns;
};

// A `Range` for each group of a row.
struct Ranges {
  float* low;
  float* high;
};

// A `Scaler` for each group of a row.
struct Scalers {
  float* scale;
  float* multiplier;
  int32_t* zero_point;
};

// What a product turns its activations into. Where fp8 becomes a float it is multiplied by 256,
// because the cheapest way to widen the weight divides that by 256.
enum class Form : uint8_t {
  kInt8,
  kUint8,       // plus 128
  kInt16Pairs,  // each four in the order 0, 2, 1, 3
  kBfloat16,
  kFloat32,
};

constexpr int size_of(Form form) {
  return form == Form::kFloat32 ? 4 : form == Form::kInt8 || form == Form::kUint8 ? 1 : 2;
}

// A stretch of K in one panel, and the activations that it is multiplied by.
struct Slab {
  const std::byte* a;  // [rows][depth]
  const std::byte* b;
  DType b_dtype;
  int rows, depth;
  const float* factors;         // if present, [blocks of kScaleBlock][rows]; they multiply the sums
  const float* column_factors;  // if present, [blocks][kPanelWidth]; they multiply `factors`
  void* totals;  // [rows][kPanelWidth], int32 or float32; the sums are added to these
};

// What turns the totals of some rows in one panel into results.
struct Epilogue {
  const void* totals;
  bool integers;
  int rows, columns;
  Table<float> a_scale;
  Table<int32_t> a_zero_point;
  alignas(64) float b_scale[kPanelWidth];
  alignas(64) float bias[kPanelWidth];
  alignas(64) int32_t b_sums[kPanelWidth];
  Matrix out;
};

inline constexpr int kVectorSlabDepth = kScaleBlock;  // the most that `multiply` takes
inline constexpr int kStreamedRows = 2, kStreamedSlabDepth = 32 * kScaleBlock;  // and `stream`

struct Kernels {
  // Conversions, with the formats' own rounding.
  void (*to_float32)(const void* values, DType dtype, int64_t count, float* out);
  void (*from_float32)(const float* values, int64_t count, DType dtype, void* out);
  // Elements are 1, 2 or 4 bytes, and strides count bytes.
  void (*transpose)(const std::byte* in, int64_t in_stride, int64_t rows, int64_t columns,
                    int element_size, std::byte* out, int64_t out_stride);
  void (*sum_rows)(const int8_t* codes, int64_t stride, int64_t rows, int64_t columns,
                   int32_t* sums);

  // Producers. All their arrays but `weight` have the one dtype.
  void (*gated)(Activation activation, const void* gate, const void* up, DType dtype, int64_t count,
                void* out);  // `out` may be `gate`
  void (*add)(const void* x, const void* residual, DType dtype, int64_t count, void* out);
  void (*rms_norm)(const void* x, const float* weight, float eps, DType dtype, int64_t count,
                   void* out);

  // Quantisation. `measure` widens the ranges that it is given.
  void (*measure)(const RowPart& values, Rule rule, Ranges ranges);
  void (*encode)(const RowPart& values, Rule rule, Scalers scalers, int8_t* codes);
  void (*decode)(const RowPart& codes, const float* scale, const int32_t* zero_point, DType dtype,
                 void* out);

  // Products. `prepare` pads `count` activations with zeros, up to `depth`.
  void (*prepare)(const void* a, DType dtype, int count, int depth, Form form, std::byte* out);
  void (*multiply)(const Slab& slab);
  void (*stream)(const Slab& slab);          // the same sums, for a product that is bound by memory
  void (*multiply_bytes)(const Slab& slab);  // by `Form::kInt8`; null without AVX-512 VNNI
  void (*widen)(const Slab& slab, Form form, std::byte* out);  // to a bfloat16 or float32 panel
  void (*add_sums)(const Slab& slab, const void* sums, const int32_t* excess);
  void (*spread_nans)(const Slab& slab);  // of an fp8 weight, which widening reads as numbers
  void (*finish)(const Epilogue& epilogue);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;  // only in a build with oneDNN

// The activation of each of the 65,536 gates of a 16-bit dtype.
const uint16_t* activation_table(Activation activation, DType dtype);

}  // namespace jq::cpu
