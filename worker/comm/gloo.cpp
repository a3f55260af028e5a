#include <sched.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "worker/comm/backends.h"

namespace ddplaunch {
namespace {

// Some versions of Gloo greet on stdout, which is the trainer's.
class MutedStdout {
 public:
  MutedStdout() { std::cout.setstate(std::ios::badbit); }
  MutedStdout(const MutedStdout&) = delete;
  MutedStdout& operator=(const MutedStdout&) = delete;
  ~MutedStdout() { std::cout.clear(); }
};

// Threads that start while this lives do not preempt another when they wake. Gloo's socket thread
// spins on a lock that the sender holds, for a whole time slice if it has taken the sender's core.
class PoliteThreads {
 public:
  PoliteThreads() { set(SCHED_BATCH); }
  PoliteThreads(const PoliteThreads&) = delete;
  PoliteThreads& operator=(const PoliteThreads&) = delete;
  ~PoliteThreads() { set(SCHED_OTHER); }

 private:
  void set(int policy) const {
    const sched_param no_priority{};
    if (is_ordinary_) sched_setscheduler(0, policy, &no_priority);
  }

  bool is_ordinary_ = sched_getscheduler(0) == SCHED_OTHER;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> connect_gloo(const Rendezvous& rendezvous) {
  using Gloo = c10d::ProcessGroupGloo;
  const PoliteThreads polite;
  c10::intrusive_ptr<Gloo::Options> options;
  if (const auto address = rendezvous.own_address()) {
    options = Gloo::Options::create(rendezvous.timeout());
    options->devices.push_back(Gloo::createDeviceForHostname(*address));
  } else {
    options = Gloo::Options::create_default(rendezvous.timeout());  // Reads GLOO_SOCKET_IFNAME.
  }
  const RankInfo& info = rendezvous.info();
  const MutedStdout muted;
  return c10::make_intrusive<Gloo>(rendezvous.store_for("gloo"), info.rank, info.world_size,
                                   options);
}

}  // namespace ddplaunch
