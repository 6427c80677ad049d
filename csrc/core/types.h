// The vocabulary that host and device code share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JQ_INLINE __host__ __device__ __forceinline__
#else
#define JQ_INLINE inline
#endif

namespace jq {

enum class DType : uint8_t { kInt8, kFp8, kInt32, kInt64, kFloat16, kBfloat16, kFloat32, kOther };

JQ_INLINE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64: return 8;
    case DType::kInt32:
    case DType::kFloat32: return 4;
    case DType::kFloat16:
    case DType::kBfloat16: return 2;
    case DType::kInt8:
    case DType::kFp8:
    case DType::kOther: break;
  }
  return 1;
}

inline constexpr int kScaleBlock = 128;  // the side of a block with one scale

template <class T>
JQ_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
JQ_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
JQ_INLINE constexpr T clamp(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

JQ_INLINE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Contiguous rows that lie `stride` elements apart. `data` is null for an absent operand.
struct Matrix {
  void* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kOther;

  template <class T>
  JQ_INLINE T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }

  JQ_INLINE bool rows_aligned(int bytes) const {
    return is_aligned(data, bytes) && stride * size_of(dtype) % bytes == 0;
  }
};

// A contiguous vector of any float dtype. `data` is null for an absent operand.
struct FloatVector {
  const void* data = nullptr;
  DType dtype = DType::kOther;
};

// Picks one matrix of a stack by an index that lives on the device.
struct StackIndex {
  const void* index = nullptr;
  DType dtype = DType::kInt32;
  int64_t size = 1;

  JQ_INLINE int64_t read() const {
    if (!index) return 0;
    const int64_t value = dtype == DType::kInt64 ? *static_cast<const int64_t*>(index)
                                                 : *static_cast<const int32_t*>(index);
    return value < 0 ? 0 : value < size ? value : size - 1;
  }
};

}  // namespace jq
