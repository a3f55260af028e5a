#pragma once

#include <boost/asio/io_context.hpp>
#include <functional>
#include <list>
#include <string>
#include <string_view>

#include "common/network.h"
#include "launcher/cluster/command_line.h"
#include "launcher/net/link.h"

namespace ddplaunch {

// Each HMAC is valid for one side of one connection, so an eavesdropper cannot reuse it.
struct Proofs {
  Proofs(const ClusterOptions& cluster, std::string_view leaders_nonce,
         std::string_view nodes_nonce);

  std::string of_node;
  std::string of_leader;
};

// A launcher's listening socket. It admits only peers that have the job's id and secret. Other
// connections do not affect the job.
class Acceptor {
 public:
  struct Caller {
    proto::Join join;
    // Its first message after the handshake. Where no such message is due, the caller wants to
    // join.
    proto::ClusterMessage purpose = proto::Introduction();
  };
  using OnCaller = std::function<void(const LinkPtr&, const Caller&)>;

  Acceptor(boost::asio::io_context& io, Listener listener, const ClusterOptions& cluster,
           const proto::Join& own, OnCaller on_caller);

 private:
  boost::asio::awaitable<void> accept_all();
  boost::asio::awaitable<void> authenticate(LinkPtr link);

  boost::asio::ip::tcp::acceptor acceptor_;
  const ClusterOptions& cluster_;
  const proto::Join& own_;
  OnCaller on_caller_;
  std::list<LinkPtr> unauthenticated_;  // The oldest first.
};

}  // namespace ddplaunch
