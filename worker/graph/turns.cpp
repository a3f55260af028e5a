#include "worker/graph/turns.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "common/error.h"

namespace ddplaunch {

std::int64_t Turn::draw_number() {
  static std::atomic<std::int64_t> drawn = 0;
  return ++drawn;
}

Turns::Turns(const std::vector<Turn*>& found) : order_(found) {
  for (const Turn* turn : found) {
    if (turn->partner() != nullptr) order_.push_back(turn->partner());
  }
  std::ranges::sort(order_, std::greater(), &Turn::number_);
  order_.erase(std::ranges::unique(order_).begin(), order_.end());
  for (Turn* turn : order_) turn->turns_ = this;
}

Turns::~Turns() {
  for (Turn* turn : order_) turn->turns_ = nullptr;
}

std::int64_t Turns::digest() const {
  std::uint64_t digest = 0;
  for (const Turn* turn : order_) {
    digest = digest * 1'000'003 + static_cast<std::uint64_t>(turn->number_);
  }
  return static_cast<std::int64_t>(digest % ((std::uint64_t{1} << 40U) - 87));
}

void Turns::take(const Turn& turn, const std::function<void()>& work) {
  const std::scoped_lock lock(mutex_);
  const auto place = static_cast<std::size_t>(std::ranges::find(order_, &turn) - order_.begin());
  if (place < begun_) {
    throw Error(
        "backward came to {} out of turn, which the other ranks cannot follow. Run the forward of "
        "Sharded and SyncBatchNorm modules on one thread, and keep parallel branches with them on "
        "one device.",
        turn.name());
  }
  advance_to(place);
  run_next(work);
}

void Turns::advance_to(std::size_t place) {
  while (begun_ < place) run_next([turn = order_[begun_]] { turn->sit_out(); });
}

void Turns::run_next(const std::function<void()>& work) {
  ++begun_;
  work();
  if (begun_ == order_.size() && after_last) after_last();
}

}  // namespace ddplaunch
