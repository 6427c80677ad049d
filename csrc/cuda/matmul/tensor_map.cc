#include "cuda/matmul/tensor_map.h"

#include <cudaTypedefs.h>

#include "cuda/device.h"

namespace jq::cuda {
namespace {

constexpr int kBoxBytes = 128;

struct Extent {
  int64_t rows, columns;
  int64_t matrices = 1, matrix_stride = 0;
};

// Through the runtime, so that the library loads on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

Status encode(const Matrix& matrix, Extent extent, int box_rows, CUtensorMap& map) {
  static const auto encoder = find_encoder();
  if (!encoder) return failed("the CUDA driver is too old for TMA");

  // The stride of an axis with one entry is never used, but must still be valid.
  const cuuint64_t row_bytes =
      extent.rows > 1 ? matrix.stride : round_up<int64_t>(extent.columns, 16);
  const cuuint64_t matrix_bytes = extent.matrices > 1 ? extent.matrix_stride : row_bytes;
  const cuuint64_t sizes[] = {cuuint64_t(extent.columns), cuuint64_t(extent.rows),
                              cuuint64_t(extent.matrices)};
  const cuuint64_t strides[] = {row_bytes, matrix_bytes};
  const cuuint32_t box[] = {kBoxBytes, cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult result =
      encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, matrix.data, sizes, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return failed("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
}

}  // namespace

Status map_activations(const MatmulParams& p, int box_rows, CUtensorMap& map) {
  return encode(p.a, {p.m, p.k}, box_rows, map);
}

Status map_weight(const MatmulParams& p, int experts, int box_rows, CUtensorMap& map) {
  const int64_t matrices = p.b_matrix_stride ? p.stack.size * experts : 1;
  return encode(p.b, {p.n, p.k, matrices, p.b_matrix_stride}, box_rows, map);
}

}  // namespace jq::cuda
