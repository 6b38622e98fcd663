// The integers by which npu operators name dtypes, those that PyTorch lacks included.
#pragma once

#include <string_view>

namespace softnpu::card {

struct DtypeCode {
  std::string_view name;
  int code;  // 256 plus the card's own id; lower numbers are PyTorch's ScalarType
  int bits;
};

inline constexpr DtypeCode kDtypeCodes[] = {
    {"float32", 256, 32},
    {"float16", 257, 16},
    {"int8", 258, 8},
    {"int32", 259, 32},
    {"uint8", 260, 8},
    {"int16", 262, 16},
    {"uint16", 263, 16},
    {"uint32", 264, 32},
    {"int64", 265, 64},
    {"uint64", 266, 64},
    {"float64", 267, 64},
    {"bool", 268, 8},
    {"complex64", 272, 64},
    {"complex128", 273, 128},
    {"bfloat16", 283, 16},
    {"int4", 285, 4},
    {"uint1", 286, 1},
    {"complex32", 289, 32},
    {"hifloat8", 290, 8},
    {"float8_e5m2", 291, 8},
    {"float8_e4m3fn", 292, 8},
    {"float8_e8m0fnu", 293, 8},
    {"float4_e2m1fn_x2", 296, 8},
    {"float4_e1m2fn_x2", 297, 8},
};

}  // namespace softnpu::card
