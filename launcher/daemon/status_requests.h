#pragma once

#include <boost/asio/io_context.hpp>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "launcher/process/attempt.h"

namespace ddplaunch {

// Collects the details of this node's ranks. If the request wants stacks, `done` is called when all
// stacks have arrived, or after some seconds.
void answer_status_request(boost::asio::io_context& io, const std::shared_ptr<Attempt>& attempt,
                           const proto::StatusRequest& request,
                           std::function<void(const proto::StatusReply&)> done);

// For `ddplaunch stacks`.
std::string describe_stacks(const std::vector<proto::RankDetails>& ranks);

}  // namespace ddplaunch
