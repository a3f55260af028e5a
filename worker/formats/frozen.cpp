#include "worker/formats/frozen.h"

#include <ATen/ATen.h>

#include <charconv>
#include <span>

#include "common/error.h"

namespace ddplaunch {
namespace {

constexpr std::string_view kFrozenPrefix = "ddplaunch/frozen/";
constexpr std::size_t kDigestDigits = 16;

// docs/checkpoint-format.md fixes this function. The constants are those of SplitMix64.
template <class Bits>
std::uint64_t sum_of_mixed_values(const at::Tensor& row_major, std::int64_t first) {
  constexpr std::uint64_t kIncrement = 0x9e3779b97f4a7c15;
  // Arithmetic that keeps a value, as averaging a constant does, may still turn -0 into 0.
  const bool has_minus_zero = row_major.is_floating_point() && sizeof(Bits) > 1;
  const std::uint64_t minus_zero = has_minus_zero ? std::uint64_t{1} << (8 * sizeof(Bits) - 1) : 0;
  std::uint64_t place = static_cast<std::uint64_t>(first) * kIncrement;
  std::uint64_t sum = 0;
  for (const Bits bits : std::span(static_cast<const Bits*>(row_major.const_data_ptr()),
                                   static_cast<std::size_t>(row_major.numel()))) {
    place += kIncrement;
    std::uint64_t mixed = place + (bits == minus_zero ? 0 : bits);
    mixed = (mixed ^ (mixed >> 30U)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27U)) * 0x94d049bb133111eb;
    sum += mixed ^ (mixed >> 31U);
  }
  return sum;
}

}  // namespace

std::string key_of_frozen(const std::string& key, std::uint64_t digest) {
  return fmt::format("{}{:016x}/{}", kFrozenPrefix, digest, key);
}

at::Tensor record_of_frozen(at::ScalarType dtype, at::IntArrayRef shape) {
  std::vector<std::int64_t> sizes = shape.vec();
  sizes.insert(sizes.begin(), 0);
  return at::empty(sizes, dtype);
}

void unpack_frozen(StoredTensors& tensors) {
  StoredTensors unpacked;
  for (auto item = tensors.lower_bound(std::string(kFrozenPrefix));
       item != tensors.end() && item->first.starts_with(kFrozenPrefix);
       item = tensors.erase(item)) {
    const std::string rest = item->first.substr(kFrozenPrefix.size());
    const std::vector<std::int64_t>& sizes = item->second.shape;
    std::uint64_t digest = 0;
    const char* end = std::from_chars(rest.data(), rest.data() + rest.size(), digest, 16).ptr;
    if (rest.find('/') != kDigestDigits || end != rest.data() + kDigestDigits || sizes.empty()) {
      throw Error("'{}' is no record of a frozen parameter.", item->first);
    }
    const std::string key = rest.substr(kDigestDigits + 1);
    const auto refuse = [key](const at::Tensor& /*host*/) {
      throw Error("'{}' was frozen, so the checkpoint does not hold its values.", key);
    };
    unpacked[key] = {.dtype = item->second.dtype,
                     .shape = {sizes.begin() + 1, sizes.end()},
                     .fill = refuse,
                     .digest = digest};
  }
  tensors.merge(unpacked);
  if (!unpacked.empty()) throw Error("'{}' is both stored and left out.", unpacked.begin()->first);
}

std::uint64_t digest_of_values(const at::Tensor& tensor, std::int64_t first) {
  // The host reorders the values, since a device would need a second tensor to do it.
  const at::Tensor values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
  switch (values.element_size()) {
    case 1:
      return sum_of_mixed_values<std::uint8_t>(values, first);
    case 2:
      return sum_of_mixed_values<std::uint16_t>(values, first);
    case 4:
      return sum_of_mixed_values<std::uint32_t>(values, first);
    default:
      return sum_of_mixed_values<std::uint64_t>(values, first);
  }
}

}  // namespace ddplaunch
