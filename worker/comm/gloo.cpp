#include <sched.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "worker/comm/backend.h"

namespace ddplaunch {
namespace {

// Some versions of Gloo print a line to stdout, which belongs to the trainer.
class MutedStdout {
 public:
  MutedStdout() { std::cout.setstate(std::ios::badbit); }
  MutedStdout(const MutedStdout&) = delete;
  MutedStdout& operator=(const MutedStdout&) = delete;
  ~MutedStdout() { std::cout.clear(); }
};

// Threads that start while this lives do not preempt others when they wake. Otherwise Gloo's socket
// thread could take the sender's core, and spin on the sender's lock for a whole time slice.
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

C10dGroup connect_gloo(const Rendezvous& rendezvous, const GroupMembers& members,
                       c10::Device device) {
  using Gloo = c10d::ProcessGroupGloo;
  const PoliteThreads polite;
  c10::intrusive_ptr<Gloo::Options> options;
  if (const auto address = rendezvous.own_address()) {
    options = Gloo::Options::create(rendezvous.timeout());
    options->devices.push_back(Gloo::createDeviceForHostname(*address));
  } else {
    options = Gloo::Options::create_default(rendezvous.timeout());  // Reads GLOO_SOCKET_IFNAME.
  }
  const auto store = rendezvous.store_for(members.name + "/gloo");
  const MutedStdout muted;
  const auto gloo = c10::make_intrusive<Gloo>(store, members.rank, members.size(), options);
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, members.rank, members.size());
  group->setDefaultBackend(c10d::ProcessGroup::GLOO);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO, gloo);
  if (!device.is_cpu()) group->setBackend(device.type(), c10d::ProcessGroup::GLOO, gloo);
  return group;
}

}  // namespace ddplaunch
