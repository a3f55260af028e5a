#pragma once

#include <boost/asio/io_context.hpp>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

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

// Collects the details of this node's ranks. If the request wants stacks, `done` is called when all
// stacks have arrived, or after some seconds.
void answer_status_request(boost::asio::io_context& io, const std::shared_ptr<Attempt>& attempt,
                           const proto::StatusRequest& request,
                           std::function<void(const proto::StatusReply&)> done);

// For `ddplaunch stacks`.
std::string describe_stacks(const std::vector<proto::RankDetails>& ranks);

}  // namespace ddplaunch
