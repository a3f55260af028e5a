#include "worker/formats/pieces.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include <charconv>
#include <memory>
#include <ranges>

#include "common/error.h"

namespace ddplaunch {
namespace {

constexpr std::string_view kPiecePrefix = "ddplaunch/piece/";

struct PiecedTensor {
  std::vector<std::int64_t> shape;
  std::map<std::int64_t, StoredTensor> pieces;  // By their first value.

  void fill_part(std::int64_t first, const at::Tensor& flat) const {
    for (const auto& [start, piece] : pieces) {
      const std::int64_t from = std::max(first, start);
      const std::int64_t to = std::min(first + flat.numel(), start + piece.shape[0]);
      if (from < to) {
        piece.part(from - start, to - from).fill(flat.narrow(0, from - first, to - from));
      }
    }
  }

  bool is_complete() const {
    std::int64_t values = 0;
    for (const auto& [start, piece] : pieces) {
      if (start != values || piece.shape.size() != 1) return false;
      if (piece.dtype != pieces.begin()->second.dtype) return false;
      values += piece.shape[0];
    }
    std::uint64_t expected = 0;
    return !c10::safe_multiplies_u64(shape, &expected) && std::cmp_equal(values, expected);
  }
};

// Takes the numbers before the next slash off `rest`.
std::vector<std::int64_t> take_numbers(std::string_view& rest, const std::string& key) {
  const std::size_t slash = rest.find('/');
  std::vector<std::int64_t> numbers;
  for (const auto word : rest.substr(0, slash) | std::views::split('x')) {
    const auto [end, error] =
        std::from_chars(word.data(), word.data() + word.size(), numbers.emplace_back());
    if (error != std::errc() || end != word.data() + word.size() || numbers.back() < 0) {
      throw Error("'{}' is no key of a piece.", key);
    }
  }
  rest.remove_prefix(slash == std::string_view::npos ? rest.size() : slash + 1);
  return numbers;
}

}  // namespace

std::string key_of_piece(const std::string& key, at::IntArrayRef shape, std::int64_t first) {
  return fmt::format("{}{}/{}/{}", kPiecePrefix, fmt::join(shape, "x"), first, key);
}

void join_pieces(StoredTensors& tensors) {
  std::map<std::string, PiecedTensor> wholes;
  for (auto item = tensors.lower_bound(std::string(kPiecePrefix));
       item != tensors.end() && item->first.starts_with(kPiecePrefix); item = tensors.erase(item)) {
    std::string_view rest = std::string_view(item->first).substr(kPiecePrefix.size());
    const auto shape = take_numbers(rest, item->first);
    const auto first = take_numbers(rest, item->first);
    PiecedTensor& whole = wholes.try_emplace(std::string(rest), shape).first->second;
    if (first.size() != 1 || whole.shape != shape ||
        !whole.pieces.emplace(first[0], item->second).second) {
      throw Error("'{}' does not go with the other pieces.", item->first);
    }
  }
  for (auto& [key, found] : wholes) {
    if (!found.is_complete() || tensors.contains(key)) {
      throw Error("the pieces of '{}' do not make up one tensor.", key);
    }
    const auto whole = std::make_shared<const PiecedTensor>(std::move(found));
    tensors[key] = {.dtype = whole->pieces.begin()->second.dtype,
                    .shape = whole->shape,
                    .fill =
                        [whole](const at::Tensor& host) {
                          const at::Tensor row_major = host.contiguous();
                          whole->fill_part(0, row_major.view(-1));
                          host.copy_(row_major);
                        },
                    .fill_part = std::bind_front(&PiecedTensor::fill_part, whole)};
  }
}

}  // namespace ddplaunch
