#pragma once

#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace ddplaunch {

class Turns;

// A node of a graph whose backward communicates, so that every rank must take it, in one order.
class Turn : public torch::autograd::Node {
 public:
  // For a collective forward, which draws its numbers whether or not it makes the nodes.
  static std::int64_t draw_number();

  Turn(std::int64_t number, torch::autograd::edge_list edges)
      : Node(std::move(edges)), number_(number) {}

  // Communicates as apply() would, on a rank whose backward does not come here.
  virtual void sit_out() = 0;
  // One that must be taken too, even where the loss does not reach it.
  virtual Turn* partner() const { return nullptr; }
  // Whether other ranks' losses depend on this rank's input.
  virtual bool couples_ranks() const { return false; }
  // Whether each input is the gradient of the leaf that the edge of that number leads to.
  virtual bool fronts_leaves() const { return false; }

 protected:
  Turns* turns() const { return turns_; }  // Null outside of ctx.backward.

 private:
  friend class Turns;

  std::int64_t number_;
  Turns* turns_ = nullptr;
};

// The turns of one ctx.backward, from the latest forward's to the earliest's.
class Turns {
 public:
  // What becomes of a shard's gradient, once it is reduced.
  struct Delivery {
    double scale;
    bool in_bfloat16;
  };

  explicit Turns(const std::vector<Turn*>& found);
  Turns(const Turns&) = delete;
  Turns& operator=(const Turns&) = delete;
  ~Turns();

  const std::vector<Turn*>& all() const { return order_; }
  // Equal on ranks that have the same turns. Many add up without overflow.
  std::int64_t digest() const;

  // Runs `work`, after sitting out the turns before this one that backward has passed by.
  void take(const Turn& turn, const std::function<void()>& work);
  // For `work` and sit_out(): those that have yet to begin.
  c10::ArrayRef<Turn*> later() const { return c10::ArrayRef(order_).slice(begun_); }
  // After backward.
  void sit_out_the_rest() { advance_to(order_.size()); }

  std::function<void()> after_last;
  // The same on all ranks. Any other shard gets no gradient.
  std::unordered_map<const c10::TensorImpl*, Delivery> deliveries;

 private:
  void advance_to(std::size_t place);
  void run_next(const std::function<void()>& work);

  std::vector<Turn*> order_;
  std::mutex mutex_;
  std::size_t begun_ = 0;
};

}  // namespace ddplaunch
