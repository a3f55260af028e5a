#pragma once

#include <boost/asio/io_context.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/error.h"
#include "common/network.h"
#include "launcher/cluster/command_line.h"
#include "launcher/net/link.h"

namespace ddplaunch {

// Where to look for the leader, and for how long.
struct Search {
  std::vector<Endpoint> endpoints;
  std::chrono::milliseconds timeout;
  // The endpoints are the user's. The launcher that has the first one may found the job there.
  bool is_first = false;
  bool ends_if_nothing_listens = false;
};

// Exactly one of the first three callbacks is called, once.
struct RendezvousListeners {
  std::function<void(Listener)> on_leading;
  // `address` is the leader's, unless the leader is at the first of the user's endpoints.
  std::function<void(LinkPtr, std::optional<std::string> address)> on_joined;
  std::function<void(const Error&)> on_failure;
  std::function<void(const std::string&)> on_waiting;

  // The rest is only for a job whose leader can be replaced. `on_listening` gets this launcher's
  // own socket, unless it is unset. That comes before the call of `introduce`.
  std::function<void(Listener)> on_listening{};
  std::function<proto::Introduction()> introduce{};
};

// Makes this launcher node 0, or joins the leader as soon as it is listening. No callback is called
// after the result has been destroyed.
[[nodiscard]] std::shared_ptr<void> start_rendezvous(boost::asio::io_context& io,
                                                     const ClusterOptions& cluster,
                                                     proto::Join join, Search search,
                                                     RendezvousListeners listeners);

}  // namespace ddplaunch
