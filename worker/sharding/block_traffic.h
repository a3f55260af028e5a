#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "worker/sharding/block.h"

namespace ddplaunch {

// The sharded blocks' memory and collectives. At any time one block is open, one more is being
// gathered, and one's gradients are being reduced. Every rank makes the same calls.
class BlockTraffic {
 public:
  using Block = std::shared_ptr<BlockWeights>;

  std::int64_t number_a_block() { return blocks_++; }

  // These close the block that is open, and start to gather the one that is likely to come next.
  void open_for_forward(const Block& block, const NodePtr& gradients_go_to);
  void open(const Block& block, const NodePtr& gradients_go_to, const Block& next);
  void close();

  // Ends the reduction that is under way, and then starts one. `start` returns what ends it.
  void reduce(const std::function<std::function<void()>()>& start);
  // After a backward. Leaves nothing open or under way.
  void settle();

 private:
  struct Ahead {
    Block block;
    std::int64_t stamp;
    Gathering gathering;
  };

  void call_off_gathering();
  void finish_reduction();

  std::int64_t blocks_ = 0;
  Block open_;
  std::optional<Ahead> ahead_;
  std::weak_ptr<BlockWeights> latest_forward_;
  std::function<void()> reduction_;
};

}  // namespace ddplaunch
