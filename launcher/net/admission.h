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

// Challenge and response: two launchers prove that they have the job's secret, without sending it.

std::string new_nonce();

// Each HMAC is valid for one side of one connection, so an eavesdropper cannot reuse it.
struct Proofs {
  Proofs(const ClusterOptions& cluster, std::string_view leaders_nonce,
         std::string_view nodes_nonce);

  std::string of_node;
  std::string of_leader;
};

// A comparison in constant time.
bool is_same_proof(std::string_view one, std::string_view other);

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
