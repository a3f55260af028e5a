#include "worker/comm/rendezvous.h"

#include <fmt/ranges.h>
#include <poll.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>

#include "common/error.h"
#include "common/network.h"
#include "common/random.h"
#include "worker/comm/mesh_plan.h"

namespace ddplaunch {
namespace {

// Loading LibTorch from a network file system can outlast a short collective timeout.
constexpr std::chrono::milliseconds kShortestStartTimeout = std::chrono::minutes(5);
// About the longest timeout that fits in the store's int of milliseconds.
constexpr std::chrono::milliseconds kEndless = std::chrono::days(24);
// Long enough for the bytes of the last collective to reach the slowest rank.
constexpr std::chrono::seconds kLastBytesTimeout(2);

std::string key(const std::string& stage, int rank) { return fmt::format("{}/{}", stage, rank); }

// If the result is empty, c10d listens instead, on every interface.
FileDescriptor listen_for_ranks(const RankInfo& info) {
  for (const std::string& address : resolve(info.master_addr)) {
    // A host's own name often resolves to loopback, which the other hosts cannot reach.
    const bool is_for_other_hosts = info.local_world_size < info.world_size &&
                                    address != info.master_addr && info.master_addr != "localhost";
    if (is_loopback(address) && is_for_other_hosts) continue;
    Listener listener = try_to_listen(address, info.master_port);
    if (listener.socket) return std::move(listener.socket);
    if (listener.error != std::errc::address_in_use) continue;
    throw Error(kExitLauncherFailed,
                "cannot listen on {}, where the ranks meet: {}. Set MASTER_PORT to a free one.",
                format_endpoint(info.master_addr, info.master_port), listener.error.message());
  }
  return {};
}

// Collective. Returns a prefix for keys that no earlier attempt has used. torchrun's store keeps
// its keys across a restart, and its nodes may count their restarts differently.
//
// Each rank writes a random token, and rank 0 answers that token. Rank 0 cannot tell a dead rank's
// token from a live rank's, so it keeps answering until every rank has used the prefix.
std::string agree_on_fresh_prefix(c10d::Store& store, const RankInfo& info,
                                  std::chrono::milliseconds timeout) {
  std::string token = random_id();
  if (info.rank != 0) {
    store.set(fmt::format("token/{}", info.rank), token);
    std::string prefix = store.get_to_str("answer/" + token);
    store.set(fmt::format("{}/received/{}", prefix, info.rank), "");
    return prefix;
  }

  const auto deadline = std::chrono::steady_clock::now() + timeout;
  std::vector<int> missing(static_cast<std::size_t>(info.world_size - 1));
  std::iota(missing.begin(), missing.end(), 1);
  while (true) {
    std::erase_if(missing, [&](int rank) {
      if (store.check({fmt::format("{}/received/{}", token, rank)})) return true;
      const std::string key = fmt::format("token/{}", rank);
      if (store.check({key})) store.set("answer/" + store.get_to_str(key), token);
      return false;
    });
    if (missing.empty()) return token;
    if (std::chrono::steady_clock::now() > deadline) {
      throw PeerError("rank {} never joined. Check that all {} ranks were started.",
                      fmt::join(missing, ", "), info.world_size);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

c10::intrusive_ptr<c10d::Store> open_store(const RankInfo& info, std::chrono::milliseconds timeout,
                                           FileDescriptor socket) {
  if (info.world_size == 1) return c10::make_intrusive<c10d::HashStore>();
  c10d::TCPStoreOptions options;
  options.port = info.master_port;
  options.isServer = info.rank == 0 && !info.launcher_serves_store;
  options.waitWorkers = false;
  options.timeout = timeout;
  if (options.isServer && !socket) socket = listen_for_ranks(info);
  if (options.isServer && socket) options.masterListenFd = socket.release();
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      "ddplaunch/" + info.job, c10::make_intrusive<c10d::TCPStore>(info.master_addr, options));
  if (!info.launcher_serves_store) return store;
  return c10::make_intrusive<c10d::PrefixStore>(agree_on_fresh_prefix(*store, info, timeout),
                                                store);
}

}  // namespace

std::string machine_id() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return host_name() + "/" + boot_id;
}

void serve_store(FileDescriptor socket, const FileDescriptor& until_closed) {
  Listener own = describe_listener(std::move(socket));
  c10d::TCPStoreOptions options;
  options.port = own.port;
  options.isServer = true;
  options.waitWorkers = false;
  options.masterListenFd = own.socket.release();
  const auto store = c10::make_intrusive<c10d::TCPStore>(own.address, options);
  pollfd closed{.fd = until_closed.get(), .events = POLLIN, .revents = 0};
  poll(&closed, 1, -1);
}

Rendezvous::Rendezvous(RankInfo info, std::chrono::milliseconds timeout, FileDescriptor socket)
    : info_(std::move(info)), timeout_(timeout) {
  try {
    store_ =
        open_store(info_, std::clamp(timeout, kShortestStartTimeout, kEndless), std::move(socket));
    await_arrivals();
    find_nodes();
  } catch (const c10::DistError& error) {
    throw PeerError("cannot meet the other ranks at {}:{}: {}", info_.master_addr,
                    info_.master_port, error.what_without_backtrace());
  }
}

void Rendezvous::await_arrivals() {
  store_->set(key("arrived", info_.rank), fmt::format("{} {}", info_.local_rank, machine_id()));
  try {
    store_->wait(keys_of_all_ranks("arrived"));
  } catch (const c10::DistStoreError&) {
    std::vector<int> absent;
    for (int rank = 0; rank < info_.world_size; ++rank) {
      if (!store_->check({key("arrived", rank)})) absent.push_back(rank);
    }
    throw PeerError("rank {} never joined at {}:{}. Check that all {} ranks were started.",
                    fmt::join(absent, ", "), info_.master_addr, info_.master_port,
                    info_.world_size);
  }
}

void Rendezvous::find_nodes() {
  nodes_.resize(static_cast<std::size_t>(info_.world_size));
  ranks_on_machine_ = info_.world_size;
  if (info_.local_world_size == info_.world_size) return;
  std::vector<RankPlace> places;
  for (const auto& bytes : store_->multiGet(keys_of_all_ranks("arrived"))) {
    const std::string text(bytes.begin(), bytes.end());
    places.push_back({text.substr(text.find(' ') + 1), std::stoi(text)});
  }
  nodes_ = number_nodes(places);
  ranks_on_machine_ =
      static_cast<int>(std::ranges::count(places, machine_id(), &RankPlace::machine));
}

std::optional<std::string> Rendezvous::own_address() const {
  if (info_.world_size == 1) return kLoopbackAddress;
  const bool is_local = info_.local_world_size == info_.world_size &&
                        (info_.master_addr == kLoopbackAddress || info_.master_addr == "localhost");
  if (is_local) return kLoopbackAddress;
  const Variables environment = process_environment();
  if (find_variable(environment, "GLOO_SOCKET_IFNAME")) return std::nullopt;
  if (auto given = find_variable(environment, kLocalAddressVariable)) return given;
  for (const std::string& address : resolve(info_.master_addr)) {
    auto own = own_address_towards(address);
    // Under another launcher, MASTER_ADDR may be localhost here and a real address elsewhere.
    const bool is_out_of_reach = is_loopback(address) &&
                                 info_.local_world_size < info_.world_size &&
                                 !find_variable(environment, kJobIdVariable);
    if (own && !is_out_of_reach) return own;
  }
  return std::nullopt;
}

c10::intrusive_ptr<c10d::Store> Rendezvous::store_for(const std::string& user) const {
  return c10::make_intrusive<c10d::PrefixStore>(user, store_);
}

std::vector<std::string> Rendezvous::finish(const std::string& summary,
                                            const std::function<void()>& if_kept_waiting) {
  const auto finished_keys = keys_of_all_ranks("finished");
  try {
    store_->set(key("finished", info_.rank), summary);
    auto all_finished =
        std::async(std::launch::async, [&] { store_->wait(finished_keys, kEndless); });
    if (all_finished.wait_for(kLastBytesTimeout) == std::future_status::timeout) if_kept_waiting();
    all_finished.get();
    store_->set(key("left", info_.rank), "");
  } catch (const c10::DistNetworkError&) {
    // Rank 0 has ended, and the store with it. Our work is done, and rank 0 has its own exit code.
    return {};
  }
  if (info_.rank != 0) return {};

  store_->wait(keys_of_all_ranks("left"));  // The store must outlive its last client.
  std::vector<std::string> summaries;
  summaries.reserve(finished_keys.size());
  for (const auto& finished : finished_keys) summaries.push_back(store_->get_to_str(finished));
  return summaries;
}

void Rendezvous::finish_without_waiting(const std::string& summary) {
  try {
    store_->set(key("finished", info_.rank), summary);
    store_->set(key("left", info_.rank), "");
  } catch (const c10::DistError&) {
    return;  // The store has ended with rank 0, so no rank is waiting on it.
  }
}

std::vector<std::string> Rendezvous::keys_of_all_ranks(const std::string& stage) const {
  std::vector<std::string> keys;
  keys.reserve(static_cast<std::size_t>(info_.world_size));
  for (int rank = 0; rank < info_.world_size; ++rank) keys.push_back(key(stage, rank));
  return keys;
}

}  // namespace ddplaunch
