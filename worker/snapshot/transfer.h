#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <thread>

#include "common/network.h"

// How a rank reads the snapshots in another node's memory. Both sides first prove the job's key.
// Nobody can write to a node's memory from outside.
namespace ddplaunch {

class SnapshotServer {
 public:
  // Serves the parts in `memory`, which must outlive the server.
  SnapshotServer(Listener listener, const FileDescriptor& memory, std::string key);
  SnapshotServer(const SnapshotServer&) = delete;
  SnapshotServer& operator=(const SnapshotServer&) = delete;
  ~SnapshotServer();

 private:
  struct Connection {
    FileDescriptor socket;
    std::atomic<bool> has_proved = false;
    std::atomic<bool> has_ended = false;
    std::jthread thread;
  };

  void accept_all();
  void make_room();
  void serve(Connection& connection) const;

  Listener listener_;
  const FileDescriptor& memory_;
  std::string key_;
  std::list<Connection> connections_;  // The oldest first. Only the accepting thread changes it.
  std::atomic<bool> is_closing_ = false;
  std::thread acceptor_;
};

// Every failure is a PeerError.
class SnapshotClient {
 public:
  SnapshotClient(const std::string& address, std::uint16_t port, const std::string& key);

  void read(std::uint64_t offset, std::span<char> into) const;
  // Makes a read on another thread fail at once.
  void interrupt() const;

 private:
  std::string name_;
  FileDescriptor socket_;
};

}  // namespace ddplaunch
