#include "launcher/net/admission.h"

#include <fmt/format.h>

#include <utility>

#include "common/secret.h"
#include "launcher/net/tasks.h"

namespace ddplaunch {

Proofs::Proofs(const ClusterOptions& cluster, std::string_view leaders_nonce,
               std::string_view nodes_nonce) {
  const auto proof_of = [&](std::string_view side) {
    return sign(cluster.secret,
                fmt::format("{} {:?} {:?} {:?}", side, cluster.job, leaders_nonce, nodes_nonce));
  };
  of_node = proof_of("node");
  of_leader = proof_of("leader");
}

Acceptor::Acceptor(boost::asio::io_context& io, Listener listener, const ClusterOptions& cluster,
                   const proto::Join& own, OnCaller on_caller)
    : acceptor_(io), cluster_(cluster), own_(own), on_caller_(std::move(on_caller)) {
  using boost::asio::ip::tcp;
  acceptor_.assign(listener.address.find(':') == std::string::npos ? tcp::v4() : tcp::v6(),
                   listener.socket.release());
  start_task(io, accept_all());
}

boost::asio::awaitable<void> Acceptor::accept_all() {
  const auto room = static_cast<std::size_t>(cluster_.max_nodes) + 256;
  while (true) {
    boost::asio::ip::tcp::socket socket(acceptor_.get_executor());
    const auto [error] = co_await acceptor_.async_accept(socket, kWithError);
    // Close the oldest connection, so that idle connections cannot keep a launcher out.
    if (!unauthenticated_.empty() && (error || unauthenticated_.size() >= room)) {
      unauthenticated_.front()->close();
      unauthenticated_.pop_front();
    } else if (error) {  // Probably out of file descriptors. An immediate retry would spin.
      co_await pause_for(std::chrono::milliseconds(100));
    }
    if (error) continue;
    unauthenticated_.push_back(std::make_shared<Link>(std::move(socket)));
    start_task(acceptor_.get_executor(), authenticate(unauthenticated_.back()));
  }
}

boost::asio::awaitable<void> Acceptor::authenticate(LinkPtr link) {
  const std::string nonce = new_nonce();
  link->send(proto::Hello{nonce});
  const Link::Received received = co_await link->receive_handshake();
  unauthenticated_.remove(link);
  const auto* join = as<proto::Join>(received);
  if (join == nullptr) co_return;
  const Proofs proofs(cluster_, nonce, join->nonce);
  if (join->job != cluster_.job) {
    link->send(proto::Refusal{
        fmt::format("the job there is not '{}'. Give every node the same --rdzv-id, and each job a "
                    "port of its own.",
                    join->job),
        /*is_for_another_job=*/true});
  } else if (!is_same_proof(join->proof, proofs.of_node)) {
    link->send(
        proto::Refusal{"this node's secret is not node 0's, or only one of them has one. "
                       "Check --secret-file and DDPLAUNCH_SECRET."});
  } else {
    link->send(proto::Welcome{proofs.of_leader});
    Caller caller{*join};
    // A launcher with other settings may send nothing more. The leader will refuse it by name.
    if (cluster_.introduces_nodes() && join->settings == own_.settings) {
      const Link::Received purpose = co_await link->receive_handshake();
      if (!std::holds_alternative<proto::ClusterMessage>(purpose)) co_return;
      caller.purpose = std::get<proto::ClusterMessage>(purpose);
    }
    on_caller_(link, caller);
  }
}

}  // namespace ddplaunch
