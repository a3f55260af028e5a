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

}  // namespace

c10::intrusive_ptr<c10d::Backend> connect_gloo(const Rendezvous& rendezvous) {
  using Gloo = c10d::ProcessGroupGloo;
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
