// Ranges, codes and dequantised values, one row at a time.
#pragma once

#include "cpu/kernels/formats.h"

namespace jq::cpu {
namespace {

// Calls `visit(group, begin, end)` for each group that `part` reaches into.
template <class Visit>
void for_each_group(const RowPart part, Visit visit) {
  int64_t group = part.begin ? part.begin / part.group_columns : 0;
  for (int64_t begin = part.begin; begin < part.end; ++group) {
    const int64_t end = std::min(part.end, (group + 1) * part.group_columns);
    visit(group, begin, end);
    begin = end;
  }
}

// Comparing the bits of magnitudes as integers carries a NaN along.
Floats larger_magnitude(Floats high, Floats values) {
  return Floats(maximum(Ints(high), Ints(magnitude(values))));
}

Floats larger_or_nan(Floats high, Floats values) {
  return values == values ? maximum(values, high) : values;
}

Floats repeat_first_lane(Floats values, AllLanes) { return values; }

Floats repeat_first_lane(Floats values, int lanes) {
  for (int lane = lanes; lane < kLanes; ++lane) values[lane] = values[0];
  return values;
}

template <class T>
void measure_symmetric(const T* row, int64_t begin, int64_t end, float& high) {
  Floats highs = splat(high);
  if constexpr (sizeof(T) == 2) {  // twice the lanes, and no conversion
    Shorts bits = {};
    for (; begin + 2 * kLanes <= end; begin += 2 * kLanes) {
      const Shorts next = read<Shorts>(row + begin) & 0x7fff;
      bits = next > bits ? next : bits;
    }
    T largest[2 * kLanes];
    write(bits, largest);
    highs = larger_magnitude(larger_magnitude(highs, load(largest)), load(largest + kLanes));
  }
  for_each_vector(begin, end, [&](int64_t i, auto lanes) {
    highs = larger_magnitude(highs, load(row + i, lanes));
  });
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, int32_t(Ints(highs)[lane]));
  high = std::bit_cast<float>(bits);
}

template <class T>
void measure_both_ends(const T* row, int64_t begin, int64_t end, float& low, float& high) {
  Floats lows = splat(low), highs = splat(high);
  Ints nans = {};
  for_each_vector(begin, end, [&](int64_t i, auto lanes) {
    const Floats values = repeat_first_lane(load(row + i, lanes), lanes);
    lows = minimum(values, lows);
    highs = maximum(values, highs);
    nans |= values != values;
  });
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lows[lane] < low) low = lows[lane];
    if (highs[lane] > high) high = highs[lane];
    if (nans[lane]) high = NAN;
  }
}

JQ_KERNEL void measure(const RowPart& part, Rule rule, Ranges ranges) {
  const bool symmetric = !has_zero_point(rule);
  with_float_type(part.dtype, [=]<class T>(T) {
    const T* row = static_cast<const T*>(part.row);
    if (part.group_columns > 1) {
      return for_each_group(part, [=](int64_t group, int64_t begin, int64_t end) {
        if (symmetric) return measure_symmetric(row, begin, end, ranges.high[group]);
        measure_both_ends(row, begin, end, ranges.low[group], ranges.high[group]);
      });
    }
    for_each_vector(part.begin, part.end, [=](int64_t i, auto lanes) {
      const Floats values = load(row + i, lanes), high = load(ranges.high + i, lanes);
      if (symmetric) return store(larger_magnitude(high, values), ranges.high + i, lanes);
      store(larger_or_nan(high, values), ranges.high + i, lanes);
      store(minimum(values, load(ranges.low + i, lanes)), ranges.low + i, lanes);
    });
  });
}

// Any int32, as the sum of two floats. Adding `high` first is exact whenever the result is small.
struct ZeroPoint {
  explicit ZeroPoint(Ints value) : high(to_floats(value & ~0xff)), low(to_floats(value & 0xff)) {}

  Floats high, low;
};

// `factor` is the scale for a rule that divides, and otherwise the multiplier.
template <Rule kRule>
Ints to_codes(Floats values, Floats factor, ZeroPoint zero_point) {
  Floats scaled = divides(kRule) ? values / factor : values * factor;
  if (is_fp8(kRule)) return to_fp8(scaled);
  scaled = Floats(Ints(scaled) & (scaled == scaled));
  if (has_zero_point(kRule)) scaled = round_to_even(scaled) + zero_point.high + zero_point.low;
  return nearest_int(minimum(maximum(scaled, splat(-128.0f)), splat(127.0f)));
}

template <Rule kRule, class T>
JQ_KERNEL void encode_row(const RowPart& part, Scalers scalers, int8_t* codes) {
  const T* row = static_cast<const T*>(part.row);
  const float* factors = divides(kRule) ? scalers.scale : scalers.multiplier;
  if (part.group_columns == 1) {
    return for_each_vector(part.begin, part.end, [=](int64_t i, auto lanes) {
      const ZeroPoint zero_point(load(scalers.zero_point + i, lanes));
      const Ints found =
          to_codes<kRule>(load(row + i, lanes), load(factors + i, lanes), zero_point);
      store(found & (magnitude(load(scalers.multiplier + i, lanes)) != INFINITY), codes + i, lanes);
    });
  }
  for_each_group(part, [=](int64_t group, int64_t begin, int64_t end) {
    if (std::isinf(scalers.multiplier[group])) return void(memset(codes + begin, 0, end - begin));
    const Floats factor = splat(factors[group]);
    const ZeroPoint zero_point(splat(scalers.zero_point[group]));
    for_each_vector(begin, end, [=](int64_t i, auto lanes) {
      store(to_codes<kRule>(load(row + i, lanes), factor, zero_point), codes + i, lanes);
    });
  });
}

// Rules that differ only in how they get their scale share a loop.
void encode(const RowPart& part, Rule rule, Scalers scalers, int8_t* codes) {
  with_float_type(part.dtype, [&]<class T>(T) {
    switch (rule) {
      case Rule::kInt8StaticZeroPoint:
      case Rule::kInt8DynamicZeroPoint:
        return encode_row<Rule::kInt8StaticZeroPoint, T>(part, scalers, codes);
      case Rule::kInt8Static: return encode_row<Rule::kInt8Static, T>(part, scalers, codes);
      case Rule::kInt8Dynamic: return encode_row<Rule::kInt8Dynamic, T>(part, scalers, codes);
      case Rule::kFp8Row: return encode_row<Rule::kFp8Row, T>(part, scalers, codes);
      case Rule::kFp8Static:
      case Rule::kFp8Tensor:
      case Rule::kFp8Group: return encode_row<Rule::kFp8Static, T>(part, scalers, codes);
    }
    no_kernel_for("rule");
  });
}

Floats from_codes(Floats fp8, ZeroPoint) { return fp8; }

Floats from_codes(Ints int8, ZeroPoint zero_point) {
  return to_floats(int8) - zero_point.low - zero_point.high;
}

template <class Code, class T>
void decode_row(const RowPart& part, const float* scales, const int32_t* zero_points, T* out) {
  const Code* codes = static_cast<const Code*>(part.row);
  if (part.group_columns == 1) {
    return for_each_vector(part.begin, part.end, [=](int64_t i, auto lanes) {
      const ZeroPoint zero_point(zero_points ? load(zero_points + i, lanes) : Ints{});
      const Floats values = from_codes(load(codes + i, lanes), zero_point);
      store(values * load(scales + i, lanes), out + i, lanes);
    });
  }
  for_each_group(part, [=](int64_t group, int64_t begin, int64_t end) {
    const ZeroPoint zero_point(splat(zero_points ? zero_points[group] : 0));
    const Floats scale = splat(scales[group]);
    for_each_vector(begin, end, [=](int64_t i, auto lanes) {
      store(from_codes(load(codes + i, lanes), zero_point) * scale, out + i, lanes);
    });
  });
}

JQ_KERNEL void decode(const RowPart& part, const float* scale, const int32_t* zero_point,
                      DType dtype, void* out) {
  with_float_type(dtype, [&]<class T>(T) {
    T* values = static_cast<T*>(out);
    if (part.dtype == DType::kFp8) return decode_row<Fp8>(part, scale, zero_point, values);
    if (part.dtype == DType::kInt8) return decode_row<int8_t>(part, scale, zero_point, values);
    no_kernel_for("dtype");
  });
}

}  // namespace
}  // namespace jq::cpu
