#pragma once

#include <torch/torch.h>

#include <cmath>

// A pole that stands on a cart, which can be pushed left or right. In metres, kilograms, seconds
// and radians.
class CartPole {
 public:
  CartPole() {
    const auto start = 0.1 * torch::rand({4}, torch::kDouble) - 0.05;
    position_ = start[0].item<double>();
    speed_ = start[1].item<double>();
    angle_ = start[2].item<double>();
    spin_ = start[3].item<double>();
  }

  torch::Tensor observe() const {
    return torch::tensor({position_, speed_, angle_, spin_}, torch::kFloat);
  }

  bool is_up() const { return std::abs(position_) < 2.4 && std::abs(angle_) < 0.21; }

  void push(bool to_the_right) {
    constexpr double kGravity = 9.8;
    constexpr double kPoleShare = 0.1 / 1.1;  // Of the whole mass.
    constexpr double kHalfLength = 0.5;
    constexpr double kPush = 10 / 1.1;
    constexpr double kTick = 0.02;
    const double sine = std::sin(angle_);
    const double cosine = std::cos(angle_);
    const double pull =
        (to_the_right ? kPush : -kPush) + kPoleShare * kHalfLength * spin_ * spin_ * sine;
    const double turn =
        (kGravity * sine - cosine * pull) / kHalfLength / (4.0 / 3 - kPoleShare * cosine * cosine);
    position_ += kTick * speed_;
    speed_ += kTick * (pull - kPoleShare * kHalfLength * turn * cosine);
    angle_ += kTick * spin_;
    spin_ += kTick * turn;
  }

 private:
  double position_;
  double speed_;
  double angle_;
  double spin_;
};
