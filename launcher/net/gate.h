#pragma once

#include <boost/asio/io_context.hpp>
#include <functional>
#include <list>

#include "common/network.h"
#include "launcher/cluster/cluster_options.h"
#include "launcher/net/link.h"

namespace ddplaunch {

// Node 0's socket. Only a caller with the job's id and its secret gets past it, and the rest cost
// the job nothing.
class Gate {
 public:
  using OnEntry = std::function<void(const LinkPtr&, const proto::Join&)>;

  Gate(boost::asio::io_context& io, Listener listener, const ClusterOptions& cluster,
       OnEntry on_entry);

 private:
  boost::asio::awaitable<void> accept_all();
  boost::asio::awaitable<void> examine(LinkPtr link);

  boost::asio::ip::tcp::acceptor acceptor_;
  const ClusterOptions& cluster_;
  OnEntry on_entry_;
  std::list<LinkPtr> strangers_;  // The oldest first.
};

}  // namespace ddplaunch
