#include "launcher/net/rendezvous.h"

#include <boost/asio/cancel_after.hpp>
#include <future>
#include <utility>

#include "common/environment.h"
#include "common/units.h"
#include "launcher/net/admission.h"
#include "launcher/net/tasks.h"

namespace ddplaunch {
namespace {

using boost::asio::awaitable;
using boost::asio::ip::tcp;

constexpr std::chrono::seconds kConnectTimeout(3);
constexpr std::chrono::seconds kFirstWaitingNotice(2);
constexpr std::chrono::seconds kWaitingNoticeInterval(30);

class Rendezvous {
 public:
  Rendezvous(const ClusterOptions& cluster, proto::Join join, RendezvousListeners listeners)
      : cluster_(cluster), join_(std::move(join)), listeners_(std::move(listeners)) {}

  static awaitable<void> run(std::unique_ptr<Rendezvous> self) {
    try {
      co_await self->try_until_timeout();
    } catch (const Error& error) {
      self->listeners_.on_failure(error);
    }
  }

 private:
  awaitable<void> try_until_timeout() {
    using Clock = std::chrono::steady_clock;
    const auto start = Clock::now();
    auto next_notice = start + kFirstWaitingNotice;
    for (std::chrono::milliseconds pause(10);;
         pause = std::min(2 * pause, std::chrono::milliseconds(500))) {
      const bool is_done = co_await try_once();
      if (is_done) co_return;
      const std::string endpoint = format_endpoint(cluster_.address, cluster_.ports[0]);
      if (Clock::now() - start > cluster_.join_timeout) {
        if (has_stale_address_) throw not_our_address();
        throw Error(kExitHang,
                    "node 0 at {} was not found within {}: {}. Check that it was started, and the "
                    "address and any firewall, or raise --join-timeout.",
                    endpoint, format_duration(cluster_.join_timeout), last_error_);
      }
      if (Clock::now() > next_notice) {
        next_notice = Clock::now() + kWaitingNoticeInterval;
        listeners_.on_waiting(fmt::format("waiting for node 0 at {}: {}.", endpoint, last_error_));
      }
      co_await pause_for(pause);
    }
  }

  awaitable<bool> try_once() {
    const bool must_lead = cluster_.is_node_0().value_or(false);
    const std::string host =
        must_lead ? cluster_.local_address.value_or(cluster_.address) : cluster_.address;
    // A DNS lookup may be slow, and signals must be handled meanwhile.
    auto lookup = std::async(std::launch::async, resolve, host);
    while (lookup.wait_for(std::chrono::milliseconds(2)) != std::future_status::ready) {
      co_await pause_for(std::chrono::milliseconds(10));
    }
    const std::vector<std::string> addresses = lookup.get();
    last_error_ = "that name has no address";  // Under Kubernetes, it gets one later.
    has_stale_address_ = false;
    if (addresses.empty()) co_return false;
    if (cluster_.is_node_0().value_or(true) && try_to_lead(addresses, must_lead)) co_return true;
    if (must_lead) {
      // The name of a new pod resolves to the old pod's address until DNS is updated.
      if (!find_variable(process_environment(), "KUBERNETES_SERVICE_HOST")) throw not_our_address();
      has_stale_address_ = true;
      co_return false;
    }
    for (const std::uint16_t port : cluster_.ports) {
      for (const std::string& address : addresses) {
        const bool has_joined =
            co_await try_to_join({boost::asio::ip::make_address(address), port});
        if (has_joined) co_return true;
      }
    }
    co_return false;
  }

  // If node ranks are assigned on arrival, the first launcher to bind the port becomes node 0.
  bool try_to_lead(const std::vector<std::string>& addresses, bool must_lead) {
    Listener listener;
    for (const std::uint16_t port : cluster_.ports) {
      for (const std::string& address : addresses) {
        listener = try_to_listen(address, port);
        if (listener.socket) {
          listeners_.on_leading(std::move(listener));
          return true;
        }
        is_port_taken_ = listener.error == std::errc::address_in_use;
        if (is_port_taken_) break;
      }
    }
    if (!must_lead) return false;
    if (is_port_taken_) throw busy_port();
    last_error_ =
        fmt::format("this is node 0, but {} cannot listen on {}: {}", join_.host,
                    format_endpoint(addresses[0], cluster_.ports[0]), listener.error.message());
    return false;
  }

  Error not_our_address() const {
    return Error(kExitUsage,
                 "{}. Give --node-rank 0 or is_host only to the host with that address. If the "
                 "others reach it through another, name its own with --local-addr.",
                 last_error_);
  }

  Error busy_port() const {
    return Error(kExitLauncherFailed,
                 "{} is in use: by another program or job, or by a second node 0. Give this job "
                 "another port, and each node its own --node-rank.",
                 format_endpoint(cluster_.address, cluster_.ports[0]));
  }

  awaitable<bool> try_to_join(tcp::endpoint endpoint) {
    tcp::socket socket(co_await boost::asio::this_coro::executor);
    const auto [error] = co_await socket.async_connect(
        endpoint, boost::asio::cancel_after(kConnectTimeout, kWithError));
    last_error_ = error && error != boost::asio::error::operation_aborted ? error.message()
                                                                          : "it does not answer";
    if (error) co_return false;

    const auto link = std::make_shared<Link>(std::move(socket));
    const Link::Received first = co_await link->receive_handshake();
    const auto* hello = as<proto::Hello>(first);
    if (hello == nullptr) co_return skip_non_launcher(first);
    join_.nonce = new_nonce();
    const Proofs proofs(cluster_, hello->nonce, join_.nonce);
    join_.proof = proofs.of_node;
    link->send(join_);
    const Link::Received second = co_await link->receive_handshake();
    const std::string where = format_endpoint(cluster_.address, endpoint.port());
    if (const auto* refusal = as<proto::Refusal>(second)) {
      last_error_ = "another job is there";
      if (refusal->is_for_another_job && cluster_.ports.size() > 1) co_return false;
      throw Error(kExitUsage, "cannot join at {}: {}", where, refusal->reason);
    }
    const auto* welcome = as<proto::Welcome>(second);
    if (welcome == nullptr) co_return false;
    if (!is_same_proof(welcome->proof, proofs.of_leader)) {
      throw Error(kExitUsage,
                  "what answers at {} does not have the job's secret. Check the address.", where);
    }
    listeners_.on_joined(link);
    co_return true;
  }

  // Handles a peer that accepted the connection but did not send Hello. Returns false.
  bool skip_non_launcher(const Link::Received& received) {
    const auto* failure = std::get_if<Link::ReadFailure>(&received);
    if (failure != nullptr && *failure == Link::ReadFailure::kClosed) {
      return false;  // The launcher there may still be starting.
    }
    last_error_ = "what listens there is no ddplaunch";
    const bool is_garbage = failure == nullptr || *failure == Link::ReadFailure::kGarbage;
    if (cluster_.ports.size() == 1 && (is_garbage || is_port_taken_)) throw busy_port();
    return false;
  }

  const ClusterOptions& cluster_;
  proto::Join join_;
  RendezvousListeners listeners_;
  std::string last_error_;
  bool is_port_taken_ = false;
  bool has_stale_address_ = false;
};

}  // namespace

void start_rendezvous(boost::asio::io_context& io, const ClusterOptions& cluster, proto::Join join,
                      RendezvousListeners listeners) {
  start_task(io, Rendezvous::run(
                     std::make_unique<Rendezvous>(cluster, std::move(join), std::move(listeners))));
}

}  // namespace ddplaunch
