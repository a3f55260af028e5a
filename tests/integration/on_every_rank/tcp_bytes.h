#pragma once

#include <linux/tcp.h>
#include <netinet/in.h>

#include <cstdint>
#include <filesystem>
#include <string>

// By this process, on the sockets that it still has.
inline std::int64_t bytes_received_over_tcp() {
  std::int64_t total = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(std::stoi(entry.path().filename()), IPPROTO_TCP, TCP_INFO, &info, &size) == 0) {
      total += static_cast<std::int64_t>(info.tcpi_bytes_received);
    }
  }
  return total;
}
