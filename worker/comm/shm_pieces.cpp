#include "worker/comm/shm_pieces.h"

#include <ATen/Dispatch.h>

#include <functional>
#include <span>

#include "worker/comm/cut.h"

namespace ddplaunch::shm {
namespace {

// The same stretch of every rank's piece of one array. All in bytes.
struct Stretch {
  const Array& array;
  std::int64_t item;
  std::int64_t start;  // In a piece.
  std::int64_t size;
  std::int64_t place;  // In a slot of a box.

  std::byte* in_piece() const { return array.piece + start; }
  std::span<std::byte> in_whole(int rank, int ranks) const {
    const Cut cut(array.values, rank, ranks);
    const std::int64_t left = cut.count * item - start;
    if (left <= 0) return {};
    return {array.whole + cut.first * item + start, static_cast<std::size_t>(std::min(size, left))};
  }
};

using Round = std::vector<Stretch>;

// Lays the pieces end to end, and calls `pass` for one slot's worth at a time.
template <class Pass>
void in_rounds(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype,
               std::int64_t slot_bytes, Pass pass) {
  const auto item = static_cast<std::int64_t>(c10::elementSize(dtype));
  Round round;
  std::int64_t filled = 0;
  for (const Array& array : arrays) {
    const std::int64_t bytes = Cut(array.values, 0, call.exchange.ranks()).length * item;
    for (std::int64_t start = 0; start < bytes;) {
      if (filled == slot_bytes) {
        pass(round);
        round.clear();
        filled = 0;
      }
      const std::int64_t size = std::min(bytes - start, slot_bytes - filled);
      round.push_back({array, item, start, size, filled});
      start += size;
      filled += size;
    }
  }
  pass(round);
}

template <class Value>
void add_values(std::byte* sum, const std::byte* left, const std::byte* right, std::size_t bytes) {
  const auto* first = reinterpret_cast<const Value*>(left);
  const std::size_t count = bytes / sizeof(Value);
  std::transform(first, first + count, reinterpret_cast<const Value*>(right),
                 reinterpret_cast<Value*>(sum), std::plus<Value>());
}

// For a reduction, a box has a slot for each other rank, of whole cache lines.
std::int64_t slot_bytes_for(int ranks) {
  return std::int64_t{ShmExchange::kBoxBytes} / std::max(1, ranks - 1) / 64 * 64;
}

// Puts the sum of each of this rank's stretches where `place_of_sum` says.
template <class Place>
void reduce_round(const ShmCall& call, const Round& round, c10::ScalarType dtype,
                  Place place_of_sum) {
  const ShmExchange& exchange = call.exchange;
  const int own = exchange.rank();
  const int ranks = exchange.ranks();
  const auto add =
      AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, toRealValueType(dtype),
                                      "a gradient's sum", [] { return &add_values<scalar_t>; });
  const auto slot = [&](int from, int to) {
    return (to < from ? to : to - 1) * slot_bytes_for(ranks);
  };
  for (const Stretch& stretch : round) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank == own) continue;
      const auto theirs = stretch.in_whole(rank, ranks);
      copy_bytes(exchange.outbox() + slot(own, rank) + stretch.place, theirs.data(), theirs.size());
    }
  }
  call.meet();
  for (const Stretch& stretch : round) {
    const auto mine = stretch.in_whole(own, ranks);
    if (mine.empty()) continue;
    const auto term = [&](int rank) {
      return rank == own ? mine.data() : exchange.inbox(rank) + slot(rank, own) + stretch.place;
    };
    std::byte* sum = place_of_sum(stretch);
    if (ranks == 1) copy_bytes(sum, mine.data(), mine.size());
    for (int rank = 1; rank < ranks; ++rank) {
      add(sum, rank == 1 ? term(0) : sum, term(rank), mine.size());
    }
  }
}

// Gives every rank each of this rank's stretches, from where `place_of_values` says.
template <class Place>
void gather_round(const ShmCall& call, const Round& round, Place place_of_values) {
  const ShmExchange& exchange = call.exchange;
  const int own = exchange.rank();
  const int ranks = exchange.ranks();
  for (const Stretch& stretch : round) {
    const auto mine = stretch.in_whole(own, ranks);
    if (mine.empty()) continue;
    copy_bytes(mine.data(), place_of_values(stretch), mine.size());
    copy_bytes(exchange.outbox() + stretch.place, place_of_values(stretch), mine.size());
  }
  call.meet();
  for (const Stretch& stretch : round) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank == own) continue;
      const auto theirs = stretch.in_whole(rank, ranks);
      copy_bytes(theirs.data(), exchange.inbox(rank) + stretch.place, theirs.size());
    }
  }
}

}  // namespace

void reduce_scatter(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype) {
  in_rounds(call, arrays, dtype, slot_bytes_for(call.exchange.ranks()), [&](const Round& round) {
    reduce_round(call, round, dtype, std::mem_fn(&Stretch::in_piece));
  });
}

void all_gather(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype) {
  in_rounds(call, arrays, dtype, ShmExchange::kBoxBytes, [&](const Round& round) {
    gather_round(call, round, std::mem_fn(&Stretch::in_piece));
  });
}

void all_reduce(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype) {
  const auto in_outbox = [&](const Stretch& stretch) {
    return call.exchange.outbox() + stretch.place;
  };
  in_rounds(call, arrays, dtype, slot_bytes_for(call.exchange.ranks()), [&](const Round& round) {
    reduce_round(call, round, dtype, in_outbox);
    gather_round(call, round, in_outbox);
  });
}

}  // namespace ddplaunch::shm
