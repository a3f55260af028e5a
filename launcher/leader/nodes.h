#pragma once

#include <boost/asio/io_context.hpp>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "launcher/net/link.h"
#include "launcher/process/timer.h"

namespace ddplaunch {

// The leader's connections to the job's nodes, by their member numbers in the NodeList.
class Nodes {
 public:
  using Send = std::function<void(const proto::ClusterMessage&)>;
  using Details = std::vector<proto::RankDetails>;

  Nodes(boost::asio::io_context& io, Send to_own_node)
      : io_(io), to_own_node_(std::move(to_own_node)) {}

  void add(int member, LinkPtr link) { links_[member] = std::move(link); }
  void remove(int member);
  void remove_all();

  void send(int member, const proto::ClusterMessage& message) const;
  void send_to_all(const proto::ClusterMessage& message) const;

  // Calls `done` with the ranks in order, when every node has answered or after some seconds.
  void request_status(proto::StatusRequest request, std::function<void(const Details&)> done);
  void on_reply(int member, const proto::StatusReply& reply);

  // Calls `done` when the other nodes have disconnected, which shows that they got every message.
  void when_disconnected(std::function<void()> done);

 private:
  struct PendingRequest {
    std::set<int> awaited;
    std::function<void(const Details&)> done;
    std::shared_ptr<boost::asio::steady_timer> deadline;
    Details details{};
  };

  void complete(std::uint64_t id);

  boost::asio::io_context& io_;
  Send to_own_node_;
  std::map<int, LinkPtr> links_;
  std::map<std::uint64_t, PendingRequest> requests_;
  std::uint64_t last_request_id_ = 0;
  std::function<void()> on_disconnected_;
  Timer disconnect_timer_{io_};
};

}  // namespace ddplaunch
