#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "launcher/process/attempt.h"
#include "launcher/process/timer.h"

namespace ddplaunch {

// Clients that have requested a checkpoint and are waiting for it.
class SaveRequests {
 public:
  using Answer = std::function<void(const proto::SaveResult&)>;

  explicit SaveRequests(boost::asio::io_context& io) : timer_(io) {}

  void add(std::shared_ptr<const Attempt> attempt, const Answer& answer);
  // Call when the attempt is over. Requests that have no checkpoint yet are answered with an error.
  void close();

 private:
  void answer_completed();
  void poll_soon();

  Timer timer_;
  std::shared_ptr<const Attempt> attempt_;
  std::map<std::uint64_t, Answer> waiting_;  // By the request's number.
};

}  // namespace ddplaunch
