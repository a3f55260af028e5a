#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <functional>
#include <utility>

namespace ddplaunch {

// Unlike Asio's timer, this one never calls back after cancel(), even if it had already expired.
class Timer {
 public:
  explicit Timer(boost::asio::io_context& io) : timer_(io) {}

  // Cancels what was started before.
  void start(std::chrono::milliseconds duration, std::function<void()> on_expiry) {
    on_expiry_ = std::move(on_expiry);
    timer_.expires_after(duration);
    timer_.async_wait([this, number = ++starts_](const boost::system::error_code& /*cancelled*/) {
      if (number == starts_ && on_expiry_) std::exchange(on_expiry_, {})();
    });
  }

  void cancel() { on_expiry_ = {}; }
  bool is_running() const { return static_cast<bool>(on_expiry_); }

 private:
  boost::asio::steady_timer timer_;
  std::function<void()> on_expiry_;
  unsigned starts_ = 0;
};

}  // namespace ddplaunch
