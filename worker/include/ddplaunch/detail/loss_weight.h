#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

namespace ddplaunch::detail {

// Acts as a double. A real double would refuse {.weight = batch.size(0)} as a narrowing conversion.
class LossWeight {
 public:
  constexpr LossWeight() = default;
  template <class Number>
    requires(!std::same_as<Number, LossWeight> && std::is_convertible_v<const Number&, double>)
  constexpr LossWeight(const Number& value) : value_(static_cast<double>(value)) {}

  constexpr operator double() const { return value_; }

  constexpr LossWeight& operator+=(LossWeight other) { return *this = value_ + other.value_; }
  constexpr LossWeight& operator-=(LossWeight other) { return *this = value_ - other.value_; }
  constexpr LossWeight& operator*=(LossWeight other) { return *this = value_ * other.value_; }
  constexpr LossWeight& operator/=(LossWeight other) { return *this = value_ / other.value_; }
  constexpr LossWeight& operator++() { return *this += 1; }
  constexpr LossWeight& operator--() { return *this -= 1; }
  constexpr LossWeight operator++(int) { return std::exchange(value_, value_ + 1); }
  constexpr LossWeight operator--(int) { return std::exchange(value_, value_ - 1); }

 private:
  double value_ = 0;
};

}  // namespace ddplaunch::detail
