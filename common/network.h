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

// The numeric addresses of a host name or address. Empty if it does not resolve yet. May block.
std::vector<std::string> resolve(const std::string& host);
// The next two functions take a numeric address.
bool is_loopback(const std::string& address);
// The local address that the kernel would use to reach `address`. Sends no packet.
std::optional<std::string> own_address_towards(const std::string& address);

struct Listener {
  FileDescriptor socket;
  std::uint16_t port = 0;
  std::string address{};
  std::error_code error{};  // Why there is no socket.
};

// Listens only on the numeric `address`, whereas c10d's store would listen on every interface. Port
// 0 takes a free port.
Listener try_to_listen(const std::string& address, std::uint16_t port);
// Like try_to_listen(), but these two throw Error on failure.
Listener listen_on(const std::string& address, std::uint16_t port);
inline Listener listen_on_loopback(std::uint16_t port) { return listen_on(kLoopbackAddress, port); }

// Adds the address and the port to a socket that listens already.
Listener describe_listener(FileDescriptor socket);

// Candidate ports that every process of a job can derive from its name. They differ between jobs.
std::vector<std::uint16_t> ports_of_job(const std::string& name);

}  // namespace ddplaunch
