#pragma once

#include <functional>
#include <string>
#include <vector>

#include "launcher/net/link.h"
#include "proto/cluster.h"

namespace ddplaunch {

// Decides which node leads a job, so that never two do. There is one in each launcher.
class Arbiter {
 public:
  // They are never called from within a call of the arbiter.
  struct Listeners {
    // The first member leads. This node may be missing, and must then join like a new one.
    std::function<void(const proto::JobState&)> on_state;
    // This node must stop leading at once. Another callback follows.
    std::function<void(const std::string& why)> on_deposed;
    std::function<void(const std::string& why)> on_failure;
    std::function<void(const std::string& text)> on_waiting;
  };

  Arbiter() = default;
  Arbiter(const Arbiter&) = delete;
  Arbiter& operator=(const Arbiter&) = delete;
  virtual ~Arbiter() = default;

  // For the leader, before each attempt.
  virtual void agree_on(std::vector<proto::Peer> members, const proto::JobHistory& history) = 0;
  // Call it after this node's ranks have ended. False if this node can do nothing about the loss.
  // A node that has trained never founds the job a second time.
  virtual bool replace_leader(bool has_trained) = 0;
  // This launcher is about to exit. It is the leader if `ends_job`, and the job then ends too.
  virtual void close(bool ends_job, std::function<void()> done) = 0;

  // Votes may arrive on any link, and can be sent on the link to a node that has joined.
  virtual void on_vote(const LinkPtr& /*link*/, const proto::Vote& /*vote*/) {}
  virtual void on_joined(const LinkPtr& /*link*/, const proto::Peer& /*peer*/) {}
  // This node has a new id, and knows nothing of the job any more.
  virtual void reset(const proto::Peer& /*self*/) {}
};

}  // namespace ddplaunch
