#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "common/file_descriptor.h"

namespace ddplaunch {

inline constexpr const char* kLoopbackAddress = "127.0.0.1";

// As in node0:29500 and [::1]:29500.
std::string format_endpoint(const std::string& host, std::uint16_t port);

// The numeric addresses of a name or an address, and none if it has none yet. It may block.
std::vector<std::string> resolve(const std::string& host);
// These two take a numeric address.
bool is_loopback(const std::string& address);
// The address of this host that `address` is reached from. It sends nothing.
std::optional<std::string> own_address_towards(const std::string& address);

struct Listener {
  FileDescriptor socket;
  std::uint16_t port = 0;
  std::string address{};
  std::error_code error{};  // Why there is no socket.
};

// Listens on that numeric address alone, where c10d's store would listen on every interface. Port 0
// takes a free one.
Listener try_to_listen(const std::string& address, std::uint16_t port);
// These throw Error.
Listener listen_on(const std::string& address, std::uint16_t port);
inline Listener listen_on_loopback(std::uint16_t port) { return listen_on(kLoopbackAddress, port); }

// Ports that all of a job's processes can work out from its name. Another job's are others.
std::vector<std::uint16_t> ports_of_job(const std::string& name);

}  // namespace ddplaunch
