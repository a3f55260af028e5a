#pragma once

#include <sys/signalfd.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>

#include "launcher/process/guard.h"

namespace ddplaunch {

// Turns the daemon's own signals, and those that the front forwards, into callbacks.
class SignalReader {
 public:
  struct Listeners {
    std::function<void(int signal)> on_forwarded;
    std::function<void(int signal)> on_direct;
    // `first` is the child that changed first, if several have.
    std::function<void(pid_t first)> on_children_changed;
    std::function<void()> on_front_lost;
  };

  SignalReader(boost::asio::io_context& io, FrontLink front, Listeners listeners);

 private:
  void read_forwarded_signals();
  void read_signals();

  Listeners listeners_;
  boost::asio::posix::stream_descriptor signal_socket_;
  boost::asio::posix::stream_descriptor signals_;
  char forwarded_ = 0;
  signalfd_siginfo direct_{};
};

}  // namespace ddplaunch
