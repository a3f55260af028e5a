// Ranks as threads with one mapping, which is the only way for ThreadSanitizer to see them meet.

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <numeric>
#include <thread>

#include "worker/comm/cut.h"
#include "worker/comm/shm_pieces.h"

namespace ddplaunch {
namespace {

constexpr int kThreadRanks = 3;

std::byte* as_bytes(std::vector<float>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

void exchange_as_rank(ShmExchange& exchange) {
  const ShmCall call{exchange, "a test", std::chrono::minutes(1)};
  for (const std::int64_t count : {1, 2, 1000, 150'001, 7}) {
    std::vector<float> values(static_cast<std::size_t>(count));
    std::iota(values.begin(), values.end(), static_cast<float>(exchange.rank()));
    std::vector<float> expected(values.size());
    std::ranges::generate(expected, [sum = 0.F]() mutable { return sum += kThreadRanks; });

    std::vector<float> piece(static_cast<std::size_t>(Cut(count, 0, kThreadRanks).length));
    std::vector<float> gathered(values.size());
    shm::reduce_scatter(call, {{as_bytes(values), count, as_bytes(piece)}}, c10::kFloat);
    shm::all_gather(call, {{as_bytes(gathered), count, as_bytes(piece)}}, c10::kFloat);
    EXPECT_EQ(gathered, expected);
    shm::all_reduce(call, {{as_bytes(values), count, nullptr}}, c10::kFloat);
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
        ShmExchange exchange(segment, own, kThreadRanks, spin);
        exchange_as_rank(exchange);
      });
    }
    for (std::thread& thread : threads) thread.join();
    close(ends[0]);
    waitpid(child, nullptr, 0);
  }
}

}  // namespace
}  // namespace ddplaunch
