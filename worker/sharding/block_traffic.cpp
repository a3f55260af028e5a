#include "worker/sharding/block_traffic.h"

#include <utility>

namespace ddplaunch {

void BlockTraffic::open_for_forward(const Block& block, const NodePtr& gradients_go_to) {
  if (open_) {
    throw Error("the forward of {} is called inside {}. Do not put one Sharded inside another.",
                block->name(), open_->name());
  }
  // Not from the last block to the first, whose copy would wait through the optimizer's step.
  if (const Block latest = std::exchange(latest_forward_, block).lock()) {
    latest->successor = block->number() > latest->number() ? block : nullptr;
  }
  open(block, gradients_go_to, block->successor.lock());
}

void BlockTraffic::open(const Block& block, const NodePtr& gradients_go_to, const Block& next) {
  close();
  if (ahead_ && (ahead_->block != block || ahead_->stamp != block->stamp())) call_off_gathering();
  open_ = block;
  block->open(ahead_ ? ahead_->gathering : block->start_gathering(), gradients_go_to);
  ahead_.reset();
  if (next) ahead_ = {next, next->stamp(), next->start_gathering()};
}

void BlockTraffic::close() {
  if (const Block block = std::exchange(open_, nullptr)) block->close();
}

void BlockTraffic::reduce(const std::function<std::function<void()>()>& start) {
  finish_reduction();
  reduction_ = start();
}

void BlockTraffic::settle() {
  close();
  call_off_gathering();
  finish_reduction();
  latest_forward_.reset();
}

void BlockTraffic::call_off_gathering() {
  if (const auto ahead = std::exchange(ahead_, std::nullopt)) ahead->gathering({});
}

void BlockTraffic::finish_reduction() {
  if (const auto finish = std::exchange(reduction_, nullptr)) finish();
}

}  // namespace ddplaunch
