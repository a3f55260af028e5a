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

// The leader's way to each member of the job, by its number in the Roster.
class Nodes {
 public:
  using Send = std::function<void(const proto::ClusterMessage&)>;
  using Seen = std::vector<proto::SeenRank>;

  Nodes(boost::asio::io_context& io, Send to_own_node)
      : io_(io), to_own_node_(std::move(to_own_node)) {}

  void add(int member, LinkPtr link) { links_[member] = std::move(link); }
  void remove(int member);

  void send(int member, const proto::ClusterMessage& message) const;
  void send_to_all(const proto::ClusterMessage& message) const;

  // Calls `done` with the ranks in order, when every node has answered or after some seconds.
  void survey(proto::Survey survey, std::function<void(const Seen&)> done);
  void take(int member, const proto::Sighting& sighting);

  // Calls `done` when the other nodes have hung up, and so have all that they were sent.
  void when_alone(std::function<void()> done);

 private:
  struct OpenSurvey {
    std::set<int> awaited;
    std::function<void(const Seen&)> done;
    std::shared_ptr<boost::asio::steady_timer> deadline;
    Seen seen{};
  };

  void conclude(std::uint64_t id);

  boost::asio::io_context& io_;
  Send to_own_node_;
  std::map<int, LinkPtr> links_;
  std::map<std::uint64_t, OpenSurvey> surveys_;
  std::uint64_t surveys_begun_ = 0;
  std::function<void()> on_alone_;
  Timer parting_{io_};
};

}  // namespace ddplaunch
