#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "launcher/process/attempt.h"
#include "launcher/process/timer.h"

namespace ddplaunch {

// Those who wait for a checkpoint that they have asked for.
class SaveRequests {
 public:
  using Answer = std::function<void(const proto::SaveResult&)>;

  explicit SaveRequests(boost::asio::io_context& io) : timer_(io) {}

  void add(std::shared_ptr<const Attempt> attempt, const Answer& answer);
  // The attempt is over, so whoever has no checkpoint by now will get none.
  void close();

 private:
  void answer_completed();
  void poll_soon();

  Timer timer_;
  std::shared_ptr<const Attempt> attempt_;
  std::map<std::uint64_t, Answer> waiting_;  // By the request's number.
};

}  // namespace ddplaunch
