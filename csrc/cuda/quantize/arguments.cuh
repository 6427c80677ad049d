// What a row kernel is launched with.
#pragma once

#include "cuda/quantize/row_layout.h"

namespace jq::cuda {

struct RowArguments {
  QuantizeParams params;
  RowLayout layout;
  Pass pass;
  Release release;

  __device__ const RowArguments& unpack(Producer) const { return *this; }
};

// The subset of `RowArguments` for the common forms. Each 64 bytes of arguments that a kernel reads
// cost it a cache miss before its first load, so what the plain quantiser needs comes first.
class CommonArguments {
 public:
  CommonArguments(const QuantizeParams& p, const RowLayout& layout, Pass pass, Release release)
      : x_(p.x.data),
        codes_(p.codes.data),
        scale_(p.scale),
        x_stride_(p.x.stride),
        codes_stride_(p.codes.stride),
        columns_(p.columns),
        bounds_(p.bounds),
        rule_(p.rule),
        chunks_(layout.chunks),
        measures_(pass != Pass::kEncode),
        has_amax_limit_(p.amax_limit),
        power_of_two_(p.power_of_two),
        release_(release),
        amax_limit_(p.amax_limit),
        second_(p.second.data),
        sum_(p.sum.data),
        weight_(p.weight.data),
        second_stride_(p.second.stride),
        sum_stride_(p.sum.stride),
        rows_(p.rows),
        rows_ahead_(layout.rows_ahead),
        eps_(p.eps) {}

  // Once this is inlined, the compiler drops the code for the fields that stay null.
  __device__ RowArguments unpack(Producer producer) const {
    QuantizeParams p = {producer};
    p.rule = rule_;
    p.power_of_two = power_of_two_;
    p.rows = rows_;
    p.columns = columns_;
    p.grouping.groups_across = ceil_div<uint32_t>(columns_, kScaleBlock);  // of the group teams
    p.x = {x_, x_stride_};
    p.second = {second_, second_stride_};
    p.weight = {weight_};
    p.eps = eps_;
    p.amax_limit = has_amax_limit_ ? amax_limit_ : nullptr;
    p.bounds = bounds_;
    p.codes = {codes_, codes_stride_};
    p.sum = {sum_, sum_stride_};
    p.scale = scale_;
    const RowLayout layout = {.chunks = chunks_, .rows_ahead = rows_ahead_};
    return {p, layout, measures_ ? Pass::kWhole : Pass::kEncode, release_};
  }

 private:
  void *x_, *codes_;
  float* scale_;
  uint32_t x_stride_, codes_stride_, columns_;
  AmaxBounds bounds_;
  Rule rule_;
  uint8_t chunks_;
  bool measures_ : 1, has_amax_limit_ : 1, power_of_two_ : 1;
  Release release_ : 2;

  const float* amax_limit_;
  void *second_, *sum_;
  const void* weight_;
  uint32_t second_stride_, sum_stride_, rows_;
  int rows_ahead_;
  float eps_;
};

template <Form kForm>
using ArgumentsOf = std::conditional_t<is_common(kForm), CommonArguments, RowArguments>;

}  // namespace jq::cuda
