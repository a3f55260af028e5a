#pragma once

#include <boost/asio/io_context.hpp>
#include <functional>
#include <list>

#include "common/network.h"
#include "launcher/cluster/cluster_options.h"
#include "launcher/net/link.h"

namespace ddplaunch {

// Node 0's listening socket. It admits only peers that have the job's id and secret. Other
// connections do not affect the job.
class Acceptor {
 public:
  using OnJoin = std::function<void(const LinkPtr&, const proto::Join&)>;

  Acceptor(boost::asio::io_context& io, Listener listener, const ClusterOptions& cluster,
           OnJoin on_join);

 private:
  boost::asio::awaitable<void> accept_all();
  boost::asio::awaitable<void> authenticate(LinkPtr link);

  boost::asio::ip::tcp::acceptor acceptor_;
  const ClusterOptions& cluster_;
  OnJoin on_join_;
  std::list<LinkPtr> unauthenticated_;  // The oldest first.
};

}  // namespace ddplaunch
