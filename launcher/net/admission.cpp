#include "launcher/net/admission.h"

#include <fmt/format.h>
#include <sys/random.h>
#include <array>
#include <boost/hash2/sha2.hpp>
#include <utility>
#include "common/error.h"
#include "launcher/net/tasks.h"

namespace ddplaunch {

std::string new_nonce() {
  std::array<std::uint64_t, 2> bits{};
  if (getrandom(bits.data(), sizeof bits, 0) != sizeof bits) {
    throw Error(kExitLauncherFailed, "cannot get random bytes from the kernel: {}.", errno_text());
  }
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

Proofs::Proofs(const ClusterOptions& cluster, std::string_view leaders_nonce,
               std::string_view nodes_nonce) {
  const auto sign = [&](std::string_view side) {
    const std::string text =
        fmt::format("{} {:?} {:?} {:?}", side, cluster.job, leaders_nonce, nodes_nonce);
    boost::hash2::hmac_sha2_256 hmac(reinterpret_cast<const unsigned char*>(cluster.secret.data()),
                                     cluster.secret.size());
    hmac.update(text.data(), text.size());
    return to_string(hmac.result());
  };
  of_node = sign("node");
  of_leader = sign("leader");
}

bool is_same_proof(std::string_view one, std::string_view other) {
  if (one.size() != other.size()) return false;
  unsigned difference = 0;
  for (std::size_t index = 0; index < one.size(); ++index) {
    difference |= static_cast<unsigned char>(one[index]) ^ static_cast<unsigned char>(other[index]);
  }
  return difference == 0;
}

Acceptor::Acceptor(boost::asio::io_context& io, Listener listener, const ClusterOptions& cluster,
                   OnJoin on_join)
    : acceptor_(io), cluster_(cluster), on_join_(std::move(on_join)) {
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
    on_join_(link, *join);
  }
}

}  // namespace ddplaunch
