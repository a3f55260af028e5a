#include "worker/snapshot/transfer.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <memory>

#include "common/error.h"
#include "common/secret.h"
#include "worker/snapshot/node_memory.h"

namespace ddplaunch {
namespace {

constexpr std::size_t kNonceChars = 32;
constexpr std::size_t kProofChars = 64;
constexpr time_t kHandshakeSeconds = 20;
// Each has a thread, so connections that prove nothing must not pile up.
constexpr std::ptrdiff_t kMaxUnproved = 256;

using ByteRange = std::array<std::uint64_t, 2>;  // An offset and a size.

std::span<char> bytes_of(ByteRange& range) {
  return {reinterpret_cast<char*>(&range), sizeof range};
}

// `move` is send, recv or sendfile for so many bytes, of which so many are done.
template <class Move>
bool move_all(std::size_t bytes, Move move) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t moved = move(done, bytes - done);
    if (moved == 0) errno = ECONNRESET;
    if (moved <= 0 && errno != EINTR) return false;
    done += static_cast<std::size_t>(std::max<ssize_t>(moved, 0));
  }
  return true;
}

bool send_all(const FileDescriptor& socket, std::span<const char> bytes) {
  return move_all(bytes.size(), [&](std::size_t done, std::size_t left) {
    return send(socket.get(), bytes.data() + done, left, MSG_NOSIGNAL);
  });
}

bool receive_all(const FileDescriptor& socket, std::span<char> into) {
  return move_all(into.size(), [&](std::size_t done, std::size_t left) {
    return recv(socket.get(), into.data() + done, left, MSG_WAITALL);
  });
}

// 0 is no limit: after the handshake, the launcher notices a node that has fallen silent.
void configure(const FileDescriptor& socket, time_t timeout_seconds) {
  const timeval timeout{.tv_sec = timeout_seconds, .tv_usec = 0};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket.get(), SOL_SOCKET, option, &timeout, sizeof timeout);
  }
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

std::string proof_of(std::string_view side, const std::string& key,
                     const std::string& servers_nonce, const std::string& clients_nonce) {
  return sign(key, fmt::format("{} {}{}", side, servers_nonce, clients_nonce));
}

FileDescriptor connect_to(const std::string& address, std::uint16_t port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  errno = EINVAL;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  while (true) {
    FileDescriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    configure(socket, kHandshakeSeconds);
    if (connect(socket.get(), found->ai_addr, found->ai_addrlen) == 0) return socket;
    if (errno == EINPROGRESS) errno = ETIMEDOUT;
    if (errno != EINTR) return {};
  }
}

}  // namespace

SnapshotServer::SnapshotServer(Listener listener, const FileDescriptor& memory, std::string key)
    : listener_(std::move(listener)),
      memory_(memory),
      key_(std::move(key)),
      acceptor_([this] { accept_all(); }) {}

SnapshotServer::~SnapshotServer() {
  is_closing_ = true;
  shutdown(listener_.socket.get(), SHUT_RDWR);
  acceptor_.join();
  for (const Connection& connection : connections_) shutdown(connection.socket.get(), SHUT_RDWR);
}

void SnapshotServer::accept_all() {
  // The connections' threads inherit this. sendfile raises SIGPIPE if its reader has died.
  sigset_t all{};
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  while (!is_closing_) {
    pollfd waiting{.fd = listener_.socket.get(), .events = POLLIN, .revents = 0};
    poll(&waiting, 1, -1);
    FileDescriptor socket(accept4(waiting.fd, nullptr, nullptr, SOCK_CLOEXEC));
    make_room();
    if (!socket) {  // Perhaps no descriptor is left. An immediate retry would spin.
      if (!is_closing_) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      continue;
    }
    Connection& connection = connections_.emplace_back();
    connection.socket = std::move(socket);
    try {
      connection.thread = std::jthread([this, &connection] {
        serve(connection);
        shutdown(connection.socket.get(), SHUT_RDWR);
        connection.has_ended = true;
      });
    } catch (const std::system_error&) {
      connections_.pop_back();  // No thread is left. The caller reports that it was turned away.
    }
  }
}

void SnapshotServer::make_room() {
  connections_.remove_if([](const Connection& one) { return one.has_ended.load(); });
  const auto is_unproved = [](const Connection& one) { return !one.has_proved; };
  if (std::ranges::count_if(connections_, is_unproved) < kMaxUnproved) return;
  const auto oldest = std::ranges::find_if(connections_, is_unproved);
  if (oldest == connections_.end()) return;
  shutdown(oldest->socket.get(), SHUT_RDWR);
  connections_.erase(oldest);
}

void SnapshotServer::serve(Connection& connection) const {
  const FileDescriptor& socket = connection.socket;
  configure(socket, kHandshakeSeconds);
  const std::string nonce = new_nonce();
  std::string theirs(kNonceChars, '\0');
  std::string proof(kProofChars, '\0');
  connection.has_proved = send_all(socket, nonce) && receive_all(socket, theirs) &&
                          receive_all(socket, proof) &&
                          is_same_proof(proof, proof_of("client", key_, nonce, theirs));
  if (!connection.has_proved || !send_all(socket, proof_of("server", key_, nonce, theirs))) return;
  configure(socket, 0);
  ByteRange range{};
  while (receive_all(socket, bytes_of(range)) && range[0] >= NodeMemory::kFirstPlace) {
    auto offset = static_cast<off_t>(range[0]);
    const auto send_some = [&](std::size_t /*done*/, std::size_t left) {
      return sendfile(socket.get(), memory_.get(), &offset, left);
    };
    if (!move_all(range[1], send_some)) return;
  }
}

SnapshotClient::SnapshotClient(const std::string& address, std::uint16_t port,
                               const std::string& key)
    : name_(format_endpoint(address, port)), socket_(connect_to(address, port)) {
  const std::string nonce = new_nonce();
  std::string theirs(kNonceChars, '\0');
  std::string proof(kProofChars, '\0');
  const bool has_answered = socket_ && receive_all(socket_, theirs) &&
                            send_all(socket_, nonce + proof_of("client", key, theirs, nonce)) &&
                            receive_all(socket_, proof);
  if (!has_answered) throw PeerError("cannot reach the snapshots at {}: {}", name_, errno_text());
  if (!is_same_proof(proof, proof_of("server", key, theirs, nonce))) {
    throw PeerError("what answers at {} does not have the job's secret", name_);
  }
  configure(socket_, 0);
}

void SnapshotClient::read(std::uint64_t offset, std::span<char> into) const {
  ByteRange range{offset, into.size()};
  if (send_all(socket_, bytes_of(range)) && receive_all(socket_, into)) return;
  throw PeerError("cannot read a snapshot from {}: {}", name_, errno_text());
}

void SnapshotClient::interrupt() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace ddplaunch
