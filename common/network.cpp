#include "common/network.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>
#include <random>
#include <utility>

#include "common/error.h"

namespace ddplaunch {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses look_up(const std::string& host, std::uint16_t port, int flags) {
  addrinfo wanted{};
  wanted.ai_flags = flags | AI_NUMERICSERV;
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found);
  return {error == 0 ? found : nullptr, freeaddrinfo};
}

std::pair<std::string, std::uint16_t> numeric_endpoint(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{'0'};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

std::pair<std::string, std::uint16_t> local_endpoint_of(const FileDescriptor& socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return numeric_endpoint(reinterpret_cast<sockaddr*>(&address), size);
}

}  // namespace

std::string format_endpoint(const std::string& host, std::uint16_t port) {
  return fmt::format("{}:{}", host.find(':') == std::string::npos ? host : '[' + host + ']', port);
}

std::vector<std::string> resolve(const std::string& host) {
  std::vector<std::string> addresses;
  const Addresses found = look_up(host, 0, 0);
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    std::string address = numeric_endpoint(entry->ai_addr, entry->ai_addrlen).first;
    if (std::ranges::count(addresses, address) == 0) addresses.push_back(std::move(address));
  }
  // IPv4 first, so that all nodes choose the same address family, whatever their own preference.
  std::ranges::stable_sort(addresses, {}, [](const std::string& address) {
    return address.find(':') != std::string::npos;
  });
  return addresses;
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

std::optional<std::string> own_address_towards(const std::string& address) {
  const Addresses peer = look_up(address, 1, AI_NUMERICHOST);
  if (!peer) return std::nullopt;
  const FileDescriptor probe(socket(peer->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe || connect(probe.get(), peer->ai_addr, peer->ai_addrlen) != 0) return std::nullopt;
  return local_endpoint_of(probe).first;
}

Listener try_to_listen(const std::string& address, std::uint16_t port) {
  const Addresses place = look_up(address, port, AI_NUMERICHOST);
  if (!place) {
    return {.socket = {}, .error = std::make_error_code(std::errc::address_not_available)};
  }
  FileDescriptor listener(socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int reuse = 1;
  if (!listener ||
      setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) != 0 ||
      bind(listener.get(), place->ai_addr, place->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return {.socket = {}, .error = {errno, std::generic_category()}};
  }
  port = local_endpoint_of(listener).second;
  return {std::move(listener), port, address};
}

Listener describe_listener(FileDescriptor socket) {
  const auto [address, port] = local_endpoint_of(socket);
  return {std::move(socket), port, address};
}

Listener listen_on(const std::string& address, std::uint16_t port) {
  Listener listener = try_to_listen(address, port);
  if (listener.socket) return listener;
  throw Error(kExitLauncherFailed,
              "cannot listen on {}, where the ranks meet: {}. Check that its interface is up and "
              "the port is free.",
              format_endpoint(address, port), listener.error.message());
}

std::vector<std::uint16_t> ports_of_job(const std::string& name) {
  // The range is below the kernel's ephemeral ports and torchrun's default ports. The C++ standard
  // defines seed_seq's results, so every host gets the same ports.
  constexpr std::uint32_t kFirst = 20'000;
  constexpr std::uint32_t kCount = 9'000;
  std::array<std::uint32_t, 4> numbers{};
  std::seed_seq(name.begin(), name.end()).generate(numbers.begin(), numbers.end());
  std::vector<std::uint16_t> ports;
  ports.reserve(numbers.size());
  for (const auto number : numbers) {
    ports.push_back(static_cast<std::uint16_t>(kFirst + number % kCount));
  }
  return ports;
}

}  // namespace ddplaunch
