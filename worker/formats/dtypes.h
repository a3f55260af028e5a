#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace ddplaunch {

// A dtype that safetensors can hold, by each of its names.
struct Dtype {
  c10::ScalarType type;
  std::uint64_t bytes;
  std::string_view in_safetensors;
  std::string_view in_python;
  std::string_view storage_class;  // Empty for the newer dtypes, which have no storage class.
};

inline constexpr auto kDtypes = std::to_array<Dtype>({
    {c10::ScalarType::Double, 8, "F64", "float64", "DoubleStorage"},
    {c10::ScalarType::Float, 4, "F32", "float32", "FloatStorage"},
    {c10::ScalarType::Half, 2, "F16", "float16", "HalfStorage"},
    {c10::ScalarType::BFloat16, 2, "BF16", "bfloat16", "BFloat16Storage"},
    {c10::ScalarType::Float8_e4m3fn, 1, "F8_E4M3", "float8_e4m3fn", ""},
    {c10::ScalarType::Float8_e5m2, 1, "F8_E5M2", "float8_e5m2", ""},
    {c10::ScalarType::Float8_e4m3fnuz, 1, "F8_E4M3FNUZ", "float8_e4m3fnuz", ""},
    {c10::ScalarType::Float8_e5m2fnuz, 1, "F8_E5M2FNUZ", "float8_e5m2fnuz", ""},
    {c10::ScalarType::Float8_e8m0fnu, 1, "F8_E8M0", "float8_e8m0fnu", ""},
    {c10::ScalarType::ComplexFloat, 8, "C64", "complex64", "ComplexFloatStorage"},
    {c10::ScalarType::Long, 8, "I64", "int64", "LongStorage"},
    {c10::ScalarType::Int, 4, "I32", "int32", "IntStorage"},
    {c10::ScalarType::Short, 2, "I16", "int16", "ShortStorage"},
    {c10::ScalarType::Char, 1, "I8", "int8", "CharStorage"},
    {c10::ScalarType::UInt64, 8, "U64", "uint64", ""},
    {c10::ScalarType::UInt32, 4, "U32", "uint32", ""},
    {c10::ScalarType::UInt16, 2, "U16", "uint16", ""},
    {c10::ScalarType::Byte, 1, "U8", "uint8", "ByteStorage"},
    {c10::ScalarType::Bool, 1, "BOOL", "bool", "BoolStorage"},
});

// Null if there is none, as in find_dtype(&Dtype::in_safetensors, "F32").
template <class Field, class Value>
const Dtype* find_dtype(Field Dtype::* field, const Value& value) {
  const auto* found = std::ranges::find(kDtypes, Field(value), field);
  return found == kDtypes.end() ? nullptr : found;
}

inline constexpr std::size_t kMaxDimensions = 64;

// Nothing if the shape is not one that a tensor can have.
inline std::optional<std::uint64_t> bytes_of(const Dtype& dtype,
                                             std::span<const std::int64_t> shape) {
  auto bytes = static_cast<std::int64_t>(dtype.bytes);
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      return std::nullopt;
    }
  }
  if (shape.size() > kMaxDimensions) return std::nullopt;
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

}  // namespace ddplaunch
