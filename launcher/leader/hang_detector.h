#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "launcher/leader/nodes.h"
#include "launcher/supervisor/hang.h"

namespace ddplaunch {

// Polls all nodes to detect a hang, and finds the ranks that the others wait for.
class HangDetector {
 public:
  // `messages` are those of the first stuck rank. They come here because it may never exit.
  using OnHang = std::function<void(const Hang&, const std::string& messages)>;

  HangDetector(boost::asio::io_context& io, Nodes& nodes, std::chrono::milliseconds timeout,
               bool ranks_are_trainers, OnHang on_hang);

  // Start and stop watching an attempt. Each call discards the replies to earlier requests.
  void begin();
  void end();

  // Reports a hang now, without waiting for the timeout.
  void report();
  void find_behind(const proto::Progress& other, std::function<void(int rank)> on_found);

 private:
  void request_status(const proto::StatusRequest& request,
                      std::function<void(const Nodes::Details&)> done);
  void poll();
  void report(const Nodes::Details& details);

  Nodes& nodes_;
  std::chrono::milliseconds timeout_;
  bool ranks_are_trainers_;
  OnHang on_hang_;
  StallCounter stall_counter_;
  Timer timer_;
  int generation_ = 0;
};

}  // namespace ddplaunch
