#include "proto/standby.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

namespace ddplaunch::proto {
namespace {

constexpr std::size_t kMaxOrderBytes = std::size_t{1} << 16U;
constexpr std::size_t kMaxOrderFds = 2 + kFdVariables.size();

// A message of `text`, with room for descriptors.
struct OrderMessage {
  explicit OrderMessage(std::string& text) : content{text.data(), text.size()} {
    header.msg_iov = &content;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec content;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxOrderFds * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

// Each entry ends with a null. It is NAME=VALUE, or NAME+ if a descriptor is sent for it, or NAME-.
bool send_order(const FileDescriptor& socket, const StandbyOrder& order) {
  std::string text;
  std::vector<int> fds{order.stdout_fd, order.stderr_fd};
  for (const auto& [name, value] : order.variables) {
    text.append(name).append("=").append(value).push_back('\0');
  }
  for (const auto& [name, fd] : order.fds) {
    text.append(name + (fd >= 0 ? "+" : "-")).push_back('\0');
    if (fd >= 0) fds.push_back(fd);
  }
  if (text.size() > kMaxOrderBytes || fds.size() > kMaxOrderFds) return false;
  OrderMessage message(text);
  const std::size_t fd_bytes = fds.size() * sizeof(int);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(fd_bytes);
  std::memcpy(CMSG_DATA(rights), fds.data(), fd_bytes);
  message.header.msg_controllen = CMSG_SPACE(fd_bytes);
  return sendmsg(socket.get(), &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
}

std::optional<StandbyOrder> receive_order(const FileDescriptor& socket) {
  std::string text(kMaxOrderBytes, '\0');
  OrderMessage message(text);
  const ssize_t bytes = TEMP_FAILURE_RETRY(recvmsg(socket.get(), &message.header, 0));
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (bytes <= 0 || rights == nullptr || (message.header.msg_flags & MSG_CTRUNC) != 0) {
    return std::nullopt;
  }
  std::array<int, kMaxOrderFds> fds{};
  std::memcpy(fds.data(), CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
  StandbyOrder order{.stdout_fd = fds[0], .stderr_fd = fds[1]};
  std::size_t next_fd = 2;
  for (std::size_t start = 0; std::cmp_less(start, bytes);) {
    const std::string entry = &text[start];
    start += entry.size() + 1;
    if (const auto equals = entry.find('='); equals != std::string::npos) {
      order.variables[entry.substr(0, equals)] = entry.substr(equals + 1);
    } else {
      order.fds[entry.substr(0, entry.size() - 1)] = entry.ends_with('+') ? fds.at(next_fd++) : -1;
    }
  }
  return order;
}

}  // namespace ddplaunch::proto
