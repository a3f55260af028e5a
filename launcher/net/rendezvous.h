#pragma once

#include <boost/asio/io_context.hpp>
#include <functional>
#include <string>

#include "common/error.h"
#include "common/network.h"
#include "launcher/cluster/command_line.h"
#include "launcher/net/link.h"

namespace ddplaunch {

// Exactly one of the first three callbacks is called, once.
struct RendezvousListeners {
  std::function<void(Listener)> on_leading;
  std::function<void(LinkPtr)> on_joined;
  std::function<void(const Error&)> on_failure;
  std::function<void(const std::string&)> on_waiting;
};

// Makes this launcher node 0, or joins node 0 as soon as it is listening.
void start_rendezvous(boost::asio::io_context& io, const ClusterOptions& cluster, proto::Join join,
                      RendezvousListeners listeners);

}  // namespace ddplaunch
