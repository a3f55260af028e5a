#pragma once

#include <chrono>

namespace ddplaunch {

// Says when the next snapshot may be taken, so that snapshots stay within their share of the time.
class SnapshotBudget {
 public:
  using Clock = std::chrono::steady_clock;

  SnapshotBudget(int percent, Clock::time_point start) : percent_(percent), since_(start) {}

  bool allows_every_step() const { return percent_ >= 100; }
  bool allows(Clock::time_point now) const { return allows_every_step() || now - since_ >= wait_; }

  // A snapshot has ended, and has kept the trainer waiting for `cost`.
  void on_snapshot(Clock::time_point now, Clock::duration cost) {
    since_ = now;
    wait_ = {};
    add_cost(cost);
  }
  // For work on that snapshot in the background.
  void add_cost(Clock::duration cost) { wait_ += cost * (kMarginPercent - percent_) / percent_; }

 private:
  // The next step is slower too, because the copy has emptied the caches.
  static constexpr int kMarginPercent = 125;

  int percent_;
  Clock::time_point since_;
  // The cost of the first one is not known. A job that ends sooner than this needs none.
  Clock::duration wait_ = std::chrono::milliseconds(200);
};

}  // namespace ddplaunch
