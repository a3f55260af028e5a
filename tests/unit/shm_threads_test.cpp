// Ranks as threads with one mapping, which is the only way for ThreadSanitizer to see them meet.

#include <gmock/gmock.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <numeric>
#include <thread>

#include "tests/support/error_from.h"
#include "worker/comm/shard_range.h"
#include "worker/comm/shm/collectives.h"

namespace ddplaunch {
namespace {

constexpr int kThreadRanks = 3;

std::byte* as_bytes(std::vector<float>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

void exchange_as_rank(ShmExchange& exchange) {
  for (const std::int64_t count : {1, 2, 1000, 150'001, 7}) {
    std::vector<float> values(static_cast<std::size_t>(count));
    std::iota(values.begin(), values.end(), static_cast<float>(exchange.rank()));
    std::vector<float> expected(values.size());
    std::ranges::generate(expected, [sum = 0.F]() mutable { return sum += kThreadRanks; });

    std::vector<float> shard(
        static_cast<std::size_t>(ShardRange(count, 0, kThreadRanks).padded_count));
    std::vector<float> gathered(values.size());
    shm::reduce_scatter(exchange, "a test",
                        {{as_bytes(values), count, c10::kFloat, as_bytes(shard)}});
    shm::all_gather(exchange, "a test",
                    {{as_bytes(gathered), count, c10::kFloat, as_bytes(shard)}});
    EXPECT_EQ(gathered, expected);
    shm::all_reduce(exchange, "a test", {{as_bytes(values), count, c10::kFloat}}, Op::kSum);
    EXPECT_EQ(values, expected);
  }
}

// A process does not see its own locks, so a child holds those that mark the ranks as present.
[[noreturn]] void stand_in_for_ranks(const std::string& address, int line) {
  std::vector<ShmSegment> present;
  present.reserve(kThreadRanks);
  for (int rank = 0; rank < kThreadRanks; ++rank) {
    present.push_back(ShmSegment::open(address, 1, rank));
  }
  char byte = 0;
  _exit(write(line, &byte, 1) == 1 && read(line, &byte, 1) == 0 ? 0 : 1);
}

TEST(ShmThreads, ExchangeWithNoRaceWhetherTheySpinOrSleep) {
  for (const bool spin : {false, true}) {
    const auto segment = std::make_shared<ShmSegment>(
        ShmSegment::create(ShmExchange::segment_bytes(kThreadRanks), kThreadRanks));
    const std::string address = segment->address();
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    const pid_t child = fork();
    close(ends.at(child == 0 ? 0 : 1));
    if (child == 0) stand_in_for_ranks(address, ends[1]);
    char ready = 0;
    ASSERT_EQ(read(ends[0], &ready, 1), 1);

    std::array<std::thread, kThreadRanks> threads;
    for (int rank = 0; std::thread& thread : threads) {
      thread = std::thread([&segment, spin, own = rank++] {
        ShmExchange exchange(segment, own, {0, 1, 2}, spin, std::chrono::minutes(1));
        exchange_as_rank(exchange);
      });
    }
    for (std::thread& thread : threads) thread.join();
    close(ends[0]);
    waitpid(child, nullptr, 0);
  }
}

TEST(ShmSegment, DoesNotOpenAStrangersFile) {
  const std::string address = "/proc/self/fd/1 ddplaunch-0123456789abcdef";
  EXPECT_THAT(error_from([&] { ShmSegment::open(address, 4096, 1); }),
              testing::HasSubstr("is not at"));
}

TEST(ShmExchange, NamesAMissingMemberByItsWorldRankAndStaysFailed) {
  const auto segment =
      std::make_shared<ShmSegment>(ShmSegment::create(ShmExchange::segment_bytes(2), 0));
  ShmExchange exchange(segment, 0, {4, 7}, /*spin=*/false, std::chrono::minutes(1));
  const std::string message = error_from([&] { exchange.barrier("one call"); });
  EXPECT_THAT(message, testing::StartsWith("rank 7 has ended"));
  EXPECT_EQ(error_from([&] { exchange.barrier("another"); }), message);
}

}  // namespace
}  // namespace ddplaunch
