#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "launcher/leader/nodes.h"
#include "launcher/supervisor/hang.h"

namespace ddplaunch {

// Looks across the nodes for the ranks that the others wait for.
class HangDetector {
 public:
  // With what the first laggard has said, as it may never exit.
  using OnHang = std::function<void(const Hang&, const std::string& messages)>;

  HangDetector(boost::asio::io_context& io, Nodes& nodes, std::chrono::milliseconds timeout,
               bool ranks_are_trainers, OnHang on_hang);

  // For an attempt. No answer from before the latest of these calls is passed on.
  void begin();
  void end();

  // Takes the job to hang now.
  void report();
  void find_behind(std::uint64_t calls, std::function<void(int rank)> on_found);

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
