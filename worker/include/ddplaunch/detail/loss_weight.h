#pragma once

#include <concepts>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>

namespace at {
class Tensor;
}  // namespace at

namespace ddplaunch::detail {

// Acts as a double. A real double would refuse {.weight = batch.size(0)} as a narrowing conversion.
// It may instead hold a tensor, and then acts as 1.
class LossWeight {
 public:
  LossWeight() = default;
  template <class Number>
    requires(!std::same_as<Number, LossWeight> && std::is_convertible_v<const Number&, double>)
  LossWeight(const Number& value) : value_(static_cast<double>(value)) {}
  template <std::same_as<at::Tensor> Tensor>
  LossWeight(const Tensor& tensor) : value_(1), tensor_(std::make_shared<Tensor>(tensor)) {}

  const at::Tensor* tensor() const { return tensor_.get(); }
  operator double() const { return value_; }

  LossWeight& operator+=(const LossWeight& other) { return *this = number() + other.number(); }
  LossWeight& operator-=(const LossWeight& other) { return *this = number() - other.number(); }
  LossWeight& operator*=(const LossWeight& other) { return *this = number() * other.number(); }
  LossWeight& operator/=(const LossWeight& other) { return *this = number() / other.number(); }
  LossWeight& operator++() { return *this += 1; }
  LossWeight& operator--() { return *this -= 1; }
  LossWeight operator++(int) { return std::exchange(value_, number() + 1); }
  LossWeight operator--(int) { return std::exchange(value_, number() - 1); }

 private:
  double number() const {
    if (!tensor_) return value_;
    throw std::logic_error("a weight that is a tensor has no arithmetic. Compute with the tensor.");
  }

  double value_ = 0;
  std::shared_ptr<const at::Tensor> tensor_;
};

}  // namespace ddplaunch::detail
