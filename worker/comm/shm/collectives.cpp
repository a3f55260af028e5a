#include "worker/comm/shm/collectives.h"

#include <ATen/Dispatch.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <span>

#include "worker/comm/shard_range.h"

namespace ddplaunch::shm {
namespace {

// Up to this size, a second barrier costs more than having every rank combine all the values.
constexpr std::int64_t kOneShotBytes = 16 << 10;

void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);  // An empty tensor's pointer is null.
}

std::int64_t item_bytes(const Array& array) {
  return static_cast<std::int64_t>(c10::elementSize(array.dtype));
}

// The same range of bytes in each of the shards of one array.
struct Chunk {
  const Array& array;
  int shards;
  std::int64_t offset_in_shard;
  std::int64_t size;
  std::int64_t offset_in_buffer;

  std::byte* in_own_shard() const { return array.shard + offset_in_shard; }

  std::span<std::byte> in_full(int shard) const {
    const ShardRange range(array.values, shard, shards);
    const std::int64_t left = range.count * item_bytes(array) - offset_in_shard;
    if (left <= 0) return {};
    return {array.full + range.first * item_bytes(array) + offset_in_shard,
            static_cast<std::size_t>(std::min(size, left))};
  }
};
using Round = std::vector<Chunk>;

// Divides each array into `shards`, and calls `run` for up to `round_bytes` of them at a time.
// There is always one round, so that ranks that disagree about an empty tensor find that out.
template <class Run>
void in_rounds(const Arrays& arrays, int shards, std::int64_t round_bytes, Run run) {
  Round round;
  std::int64_t filled = 0;
  for (const Array& array : arrays) {
    const std::int64_t end =
        item_bytes(array) *
        std::min(array.end_in_shard, ShardRange(array.values, 0, shards).padded_count);
    for (std::int64_t offset = item_bytes(array) * array.first_in_shard; offset < end;) {
      if (filled == round_bytes) {
        run(round);
        round.clear();
        filled = 0;
      }
      const std::int64_t size = std::min(end - offset, round_bytes - filled);
      round.push_back({array, shards, offset, size, filled});
      offset += size;
      filled += size;
    }
  }
  run(round);
}

template <class Value>
void combine_values(Op op, std::byte* result, const std::byte* left, const std::byte* right,
                    std::size_t bytes) {
  const auto apply = [&](auto operation) {
    std::transform(
        reinterpret_cast<const Value*>(left), reinterpret_cast<const Value*>(left + bytes),
        reinterpret_cast<const Value*>(right), reinterpret_cast<Value*>(result), operation);
  };
  if (op == Op::kMin) {
    apply([](Value one, Value other) {
      return one < other || std::isnan(static_cast<double>(one)) ? one : other;
    });
  } else if (op == Op::kMax) {
    apply([](Value one, Value other) {
      return one > other || std::isnan(static_cast<double>(one)) ? one : other;
    });
  } else {
    apply(std::plus<Value>());
  }
}

// `term` gives the address of a rank's values.
template <class Term>
void combine_ranks(Op op, c10::ScalarType dtype, int ranks, Term term,
                   std::span<std::byte> result) {
  const auto combine =
      AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, toRealValueType(dtype), "a reduction",
                                 [] { return &combine_values<scalar_t>; });
  if (ranks == 1) copy_bytes(result.data(), term(0), result.size());
  for (int rank = 1; rank < ranks; ++rank) {
    combine(op, result.data(), rank == 1 ? term(0) : result.data(), term(rank), result.size());
  }
}

// In a reduce-scatter, a buffer has one part for each other rank. Each is whole cache lines.
std::int64_t part_bytes(int ranks) {
  return std::int64_t{ShmExchange::kBufferBytes} / std::max(1, ranks - 1) / 64 * 64;
}

// Writes the reduction of each of this rank's chunks to the address that `result_of` gives.
template <class Address>
void reduce_round(ShmExchange& exchange, std::string_view call, const Round& round, Op op,
                  Address result_of) {
  const int own = exchange.rank();
  const int ranks = exchange.ranks();
  const auto part = [&](int from, int to) { return (to < from ? to : to - 1) * part_bytes(ranks); };
  for (const Chunk& chunk : round) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank == own) continue;
      const auto theirs = chunk.in_full(rank);
      copy_bytes(exchange.outbox() + part(own, rank) + chunk.offset_in_buffer, theirs.data(),
                 theirs.size());
    }
  }
  exchange.barrier(call);
  for (const Chunk& chunk : round) {
    const auto mine = chunk.in_full(own);
    if (mine.empty()) continue;
    const auto term = [&](int rank) {
      return rank == own ? mine.data()
                         : exchange.inbox(rank) + part(rank, own) + chunk.offset_in_buffer;
    };
    combine_ranks(op, chunk.array.dtype, ranks, term, {result_of(chunk), mine.size()});
  }
}

// Copies each of this rank's chunks, from the address that `source_of` gives, to every rank.
template <class Address>
void gather_round(ShmExchange& exchange, std::string_view call, const Round& round,
                  Address source_of) {
  for (const Chunk& chunk : round) {
    const auto mine = chunk.in_full(exchange.rank());
    if (mine.empty()) continue;
    copy_bytes(mine.data(), source_of(chunk), mine.size());
    copy_bytes(exchange.outbox() + chunk.offset_in_buffer, source_of(chunk), mine.size());
  }
  exchange.barrier(call);
  for (const Chunk& chunk : round) {
    for (int rank = 0; rank < exchange.ranks(); ++rank) {
      if (rank == exchange.rank()) continue;
      const auto theirs = chunk.in_full(rank);
      copy_bytes(theirs.data(), exchange.inbox(rank) + chunk.offset_in_buffer, theirs.size());
    }
  }
}

// Passes the arrays undivided. After each barrier, `receive` gets each chunk and its own memory.
template <class Receive>
void pass_full_arrays(ShmExchange& exchange, std::string_view call, const Arrays& arrays,
                      bool sends, Receive receive) {
  in_rounds(arrays, 1, ShmExchange::kBufferBytes, [&](const Round& round) {
    for (const Chunk& chunk : round) {
      const auto own = chunk.in_full(0);
      if (sends) copy_bytes(exchange.outbox() + chunk.offset_in_buffer, own.data(), own.size());
    }
    exchange.barrier(call);
    for (const Chunk& chunk : round) receive(chunk, chunk.in_full(0));
  });
}

}  // namespace

void reduce_scatter(ShmExchange& exchange, std::string_view call, const Arrays& arrays) {
  in_rounds(arrays, exchange.ranks(), part_bytes(exchange.ranks()), [&](const Round& round) {
    reduce_round(exchange, call, round, Op::kSum, std::mem_fn(&Chunk::in_own_shard));
  });
}

void all_gather(ShmExchange& exchange, std::string_view call, const Arrays& arrays) {
  in_rounds(arrays, exchange.ranks(), ShmExchange::kBufferBytes, [&](const Round& round) {
    gather_round(exchange, call, round, std::mem_fn(&Chunk::in_own_shard));
  });
}

void all_reduce(ShmExchange& exchange, std::string_view call, const Arrays& arrays, Op op) {
  if (exchange.ranks() == 1) return;
  std::int64_t bytes = 0;
  for (const Array& array : arrays) bytes += array.values * item_bytes(array);
  if (bytes <= kOneShotBytes) {
    pass_full_arrays(exchange, call, arrays, true, [&](const Chunk& chunk, auto own) {
      const auto term = [&](int rank) { return exchange.inbox(rank) + chunk.offset_in_buffer; };
      combine_ranks(op, chunk.array.dtype, exchange.ranks(), term, own);
    });
    return;
  }
  // Each round is gathered right after it is reduced, while it is still in the cache.
  const auto in_outbox = [&](const Chunk& chunk) {
    return exchange.outbox() + chunk.offset_in_buffer;
  };
  in_rounds(arrays, exchange.ranks(), part_bytes(exchange.ranks()), [&](const Round& round) {
    reduce_round(exchange, call, round, op, in_outbox);
    gather_round(exchange, call, round, in_outbox);
  });
}

void broadcast(ShmExchange& exchange, std::string_view call, const Arrays& arrays, int root) {
  const bool is_root = exchange.rank() == root;
  pass_full_arrays(exchange, call, arrays, is_root, [&](const Chunk& chunk, auto own) {
    if (!is_root) copy_bytes(own.data(), exchange.inbox(root) + chunk.offset_in_buffer, own.size());
  });
}

}  // namespace ddplaunch::shm
