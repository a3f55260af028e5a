#include "worker/data/prefetcher.h"

#include <gmock/gmock.h>

#include <atomic>
#include <latch>
#include <stdexcept>

#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

std::size_t value_of(const Prefetcher::Item& item) {
  return *static_cast<std::size_t*>(item.get());
}

// The result of each task is its index. It first calls `on_run` with that.
Prefetcher::NextTask counting(std::size_t tasks, const std::function<void(std::size_t)>& on_run) {
  return [=, next = std::size_t{0}]() mutable -> Prefetcher::Task {
    if (next == tasks) return nullptr;
    return [on_run, index = next++](std::size_t /*thread*/) {
      on_run(index);
      return std::make_shared<std::size_t>(index);
    };
  };
}

TEST(Prefetcher, KeepsTheOrderWhenLaterItemsAreReadyFirst) {
  std::latch second_is_made(1);
  Prefetcher prefetcher(
      3, counting(20, [&](std::size_t index) {
        if (index == 0) second_is_made.wait();
        if (index == 4) second_is_made.count_down();  // The thread that made item 1 has moved on.
      }));
  for (std::size_t index = 0; index < 20; ++index) EXPECT_EQ(value_of(prefetcher.next()), index);
  EXPECT_EQ(prefetcher.next(), nullptr);
}

TEST(Prefetcher, ThrowsAtTheItemThatFailed) {
  Prefetcher prefetcher(2, counting(5, [](std::size_t index) {
                          if (index == 1) throw std::runtime_error("sample 1 is damaged");
                        }));
  EXPECT_EQ(value_of(prefetcher.next()), 0U);
  EXPECT_EQ(error_from([&] { prefetcher.next(); }), "sample 1 is damaged");
}

TEST(Prefetcher, StaysABoundedWayAheadAndStopsEarly) {
  std::atomic<std::size_t> asked_for = 0;
  std::atomic<bool> ran_ahead = false;
  {
    Prefetcher prefetcher(2, counting(1'000'000, [&](std::size_t index) {
                            if (index >= asked_for + 2 * Prefetcher::kDepth) ran_ahead = true;
                          }));
    while (++asked_for < 2000) prefetcher.next();
  }
  EXPECT_FALSE(ran_ahead);
}

}  // namespace
}  // namespace ddplaunch
