#include <vector>

#include "cpu/backend.h"
#include "cpu/formats.h"

// The compiler vectorises these loops, once for each level, and the loader picks one.
#if defined(__x86_64__) && defined(__GLIBC__)
#define JQ_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define JQ_VECTORISED
#endif

namespace jq::cpu {
namespace {

constexpr int64_t kPanelRows = 64;  // of each operand, widened at a time
constexpr int kLanes = 16;          // partial sums; fixed, so that every processor sums alike

JQ_VECTORISED int32_t dot(const int16_t* a, const int16_t* b, int64_t depth) {
  int32_t sum = 0;
  for (int64_t i = 0; i < depth; ++i) sum += a[i] * b[i];
  return sum;
}

JQ_VECTORISED float dot(const float* a, const float* b, int64_t depth) {
  float sums[kLanes] = {};
  for (int64_t i = 0; i < depth; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  float sum = 0;
  for (const float partial : sums) sum += partial;
  return sum;
}

JQ_VECTORISED void widen(const uint8_t* codes, int64_t count, int16_t* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = int8_t(codes[i]);
}

JQ_VECTORISED void widen(const uint8_t* codes, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = from_fp8(codes[i]);
}

// A few rows of an operand in a type that the processor multiplies, padded with zeros.
template <class T>
class Panel {
 public:
  Panel(int64_t rows, int64_t k)
      : k_(k),
        depth_(round_up<int64_t>(k, kScaleBlock)),
        values_(std::min(rows, kPanelRows) * depth_) {}

  void load(const uint8_t* codes, int64_t stride, int64_t rows) {
    for (int64_t i = 0; i < rows; ++i) widen(codes + i * stride, k_, values_.data() + i * depth_);
  }

  const T* row(int64_t index) const { return values_.data() + index * depth_; }
  int64_t depth() const { return depth_; }

 private:
  int64_t k_, depth_;
  std::vector<T> values_;
};

struct Position {
  int64_t m, n, matrix;
};

float scaled_dot(const MatmulParams& p, Position at, const int16_t* a, const int16_t* b,
                 int64_t depth) {
  int64_t sum = dot(a, b, depth);
  if (p.a_zero_point.data) sum -= int64_t(*p.a_zero_point.at(at.m)) * *p.b_sums.at(at.n, at.matrix);
  return float(sum) * *p.a_scale.at(at.m);
}

float scaled_dot(const MatmulParams& p, Position at, const float* a, const float* b,
                 int64_t depth) {
  if (!p.block_scaled) return dot(a, b, depth) * *p.a_scale.at(at.m);
  const float* a_scale = p.a_scale.at(at.m);
  const float* b_scale = p.b_scale.at(at.n / kScaleBlock, at.matrix);
  float sum = 0;
  for (int64_t k = 0; k < depth; k += kScaleBlock) {
    sum += dot(a + k, b + k, kScaleBlock) * (*a_scale++ * *b_scale++);
  }
  return sum;
}

template <class T>
void multiply(const MatmulParams& p) {
  const int64_t matrix = p.stack.read();
  Panel<T> a(p.m, p.k), b(p.n, p.k);
  for (int64_t n0 = 0; n0 < p.n; n0 += kPanelRows) {
    const int64_t columns = std::min(kPanelRows, p.n - n0);
    b.load(p.b.row<uint8_t>(n0) + matrix * p.b_matrix_stride, p.b.stride, columns);
    for (int64_t m0 = 0; m0 < p.m; m0 += kPanelRows) {
      const int64_t rows = std::min(kPanelRows, p.m - m0);
      a.load(p.a.row<uint8_t>(m0), p.a.stride, rows);
      for (int64_t m = m0; m < m0 + rows; ++m) {
        for (int64_t n = n0; n < n0 + columns; ++n) {
          const float sum = scaled_dot(p, {m, n, matrix}, a.row(m - m0), b.row(n - n0), a.depth());
          const float scale = p.block_scaled ? 1.0f : *p.b_scale.at(n, matrix);
          const float bias = p.bias.data ? load_float(p.bias.data, p.bias.dtype, n) : 0.0f;
          store_float(p.out, m, n, std::fma(sum, scale, bias));
        }
      }
    }
  }
}

}  // namespace

Status CpuBackend::matmul(const MatmulParams& p, std::string_view plan) const {
  JQ_REQUIRE(plan.empty(), "the CPU back end has no plans to choose from");
  p.a.dtype == DType::kInt8 ? multiply<int16_t>(p) : multiply<float>(p);
  return {};
}

std::string describe() { return "portable C++, one thread"; }

}  // namespace jq::cpu
