#pragma once

#include <boost/asio/awaitable.hpp>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "launcher/cluster/command_line.h"
#include "launcher/net/link.h"

namespace ddplaunch {

// What has answered at an address.
struct Dialed {
  enum Outcome : std::uint8_t {
    kWelcome,  // A launcher of this job. Both sides have proved the secret.
    kNothingListens,
    kNoConnection,
    kClosed,
    kSilence,
    kGarbage,
    kAnotherJob,
    kRefusal,
    kImpostor,
  };

  Outcome outcome;
  std::string reason{};
  LinkPtr link{};
};

// The caller's side of the handshake. `address` is numeric.
boost::asio::awaitable<Dialed> dial(const ClusterOptions* cluster, proto::Join join,
                                    std::string address, std::uint16_t port);

// Like resolve(), but the event loop goes on during a slow DNS lookup.
boost::asio::awaitable<std::vector<std::string>> resolve_in_background(std::string host);

}  // namespace ddplaunch
