#include "worker/comm/shm_pieces.h"

#include <ATen/Dispatch.h>

#include <cstring>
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

// Lays the pieces end to end, and passes one slot's worth at each meeting.
template <class Send, class Receive>
void in_rounds(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype,
               std::int64_t slot_bytes, Send send, Receive receive) {
  const auto item = static_cast<std::int64_t>(c10::elementSize(dtype));
  std::vector<Stretch> round;
  std::int64_t filled = 0;
  const auto pass = [&] {
    for (const Stretch& stretch : round) send(stretch);
    call.meet();
    for (const Stretch& stretch : round) receive(stretch);
    round.clear();
    filled = 0;
  };
  for (const Array& array : arrays) {
    const std::int64_t bytes = Cut(array.values, 0, call.exchange.ranks()).length * item;
    for (std::int64_t start = 0; start < bytes;) {
      if (filled == slot_bytes) pass();
      const std::int64_t size = std::min(bytes - start, slot_bytes - filled);
      round.push_back({array, item, start, size, filled});
      start += size;
      filled += size;
    }
  }
  pass();
}

void copy_span(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

template <class Value>
void add_values(std::byte* sum, const std::byte* left, const std::byte* right, std::size_t bytes) {
  const auto* first = reinterpret_cast<const Value*>(left);
  std::transform(first, first + bytes / sizeof(Value), reinterpret_cast<const Value*>(right),
                 reinterpret_cast<Value*>(sum), std::plus<Value>());
}

}  // namespace

void reduce_scatter(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype) {
  const ShmExchange& exchange = call.exchange;
  const int own = exchange.rank();
  const int ranks = exchange.ranks();
  const auto add =
      AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, toRealValueType(dtype),
                                      "reduce_scatter", [] { return &add_values<scalar_t>; });
  // A box has a slot for each other rank, of whole cache lines.
  const auto slot_bytes = std::int64_t{ShmExchange::kBoxBytes} / std::max(1, ranks - 1) / 64 * 64;
  const auto slot = [&](int from, int to) { return (to < from ? to : to - 1) * slot_bytes; };
  const auto send = [&](const Stretch& stretch) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank == own) continue;
      const auto theirs = stretch.in_whole(rank, ranks);
      copy_span(exchange.outbox() + slot(own, rank) + stretch.place, theirs.data(), theirs.size());
    }
  };
  const auto receive = [&](const Stretch& stretch) {
    const auto mine = stretch.in_whole(own, ranks);
    if (mine.empty()) return;
    const auto term = [&](int rank) {
      return rank == own ? mine.data() : exchange.inbox(rank) + slot(rank, own) + stretch.place;
    };
    if (ranks == 1) copy_span(stretch.in_piece(), mine.data(), mine.size());
    for (int rank = 1; rank < ranks; ++rank) {
      add(stretch.in_piece(), rank == 1 ? term(0) : stretch.in_piece(), term(rank), mine.size());
    }
  };
  in_rounds(call, arrays, dtype, slot_bytes, send, receive);
}

void all_gather(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype) {
  const ShmExchange& exchange = call.exchange;
  const int own = exchange.rank();
  const int ranks = exchange.ranks();
  const auto send = [&](const Stretch& stretch) {
    const auto mine = stretch.in_whole(own, ranks);
    if (mine.empty()) return;
    copy_span(exchange.outbox() + stretch.place, stretch.in_piece(), mine.size());
    copy_span(mine.data(), stretch.in_piece(), mine.size());
  };
  const auto receive = [&](const Stretch& stretch) {
    for (int rank = 0; rank < ranks; ++rank) {
      const auto theirs = stretch.in_whole(rank, ranks);
      if (rank != own)
        copy_span(theirs.data(), exchange.inbox(rank) + stretch.place, theirs.size());
    }
  };
  in_rounds(call, arrays, dtype, ShmExchange::kBoxBytes, send, receive);
}

}  // namespace ddplaunch::shm
