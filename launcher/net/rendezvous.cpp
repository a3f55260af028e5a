#include "launcher/net/rendezvous.h"

#include <span>
#include <utility>

#include "common/environment.h"
#include "common/units.h"
#include "launcher/net/dial.h"
#include "launcher/net/tasks.h"

namespace ddplaunch {
namespace {

using boost::asio::awaitable;

constexpr std::chrono::seconds kFirstWaitingNotice(2);
constexpr std::chrono::seconds kWaitingNoticeInterval(30);

class Rendezvous {
 public:
  Rendezvous(const ClusterOptions& cluster, proto::Join join, Search search,
             RendezvousListeners listeners, std::weak_ptr<void> wanted)
      : cluster_(cluster),
        join_(std::move(join)),
        search_(std::move(search)),
        listeners_(std::move(listeners)),
        wanted_(std::move(wanted)) {}

  static awaitable<void> run(std::unique_ptr<Rendezvous> self) {
    try {
      co_await self->try_until_timeout();
    } catch (const Error& error) {
      if (!self->wanted_.expired()) self->listeners_.on_failure(error);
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
      if (is_done || wanted_.expired()) co_return;
      const std::string whom =
          fmt::format("{} at {}{}", search_.is_first ? "node 0" : "the leader", describe(first()),
                      search_.endpoints.size() > 1 ? ", or at the other addresses" : "");
      if (Clock::now() - start > search_.timeout) {
        if (has_stale_address_) throw not_our_address();
        throw Error(kExitHang,
                    "{} was not found within {}: {}. Check that it was started, and the address "
                    "and any firewall, or raise --join-timeout.",
                    whom, format_duration(search_.timeout), last_error_);
      }
      if (Clock::now() > next_notice) {
        next_notice = Clock::now() + kWaitingNoticeInterval;
        listeners_.on_waiting(fmt::format("waiting for {}: {}.", whom, last_error_));
      }
      co_await pause_for(pause);
    }
  }

  // The job may be running already, without the node at the first address. So the others come
  // first.
  awaitable<bool> try_once() {
    has_found_job_ = has_stale_address_ = false;
    for (const Endpoint& other : std::span(search_.endpoints).subspan(1)) {
      const std::vector<std::string> addresses = co_await resolve_in_background(other.host);
      const bool has_joined = co_await try_to_join(other, addresses);
      if (has_joined) co_return true;
    }
    const bool may_lead = search_.is_first && !has_found_job_ && !cluster_.only_joins &&
                          cluster_.is_node_0().value_or(true);
    const bool must_lead = may_lead && cluster_.is_node_0().value_or(false);
    const std::string host =
        must_lead ? cluster_.local_address.value_or(first().host) : first().host;
    const std::vector<std::string> addresses = co_await resolve_in_background(host);
    last_error_ = "that name has no address";  // Under Kubernetes, it gets one later.
    if (addresses.empty() || wanted_.expired()) co_return false;
    if (may_lead && try_to_lead(addresses, must_lead)) co_return true;
    if (must_lead) {
      // The name of a new pod resolves to the old pod's address until DNS is updated.
      if (!find_variable(process_environment(), "KUBERNETES_SERVICE_HOST")) throw not_our_address();
      has_stale_address_ = true;
      co_return false;
    }
    co_return co_await try_to_join(first(), addresses);
  }

  // If node ranks are assigned on arrival, the first launcher to bind the port becomes node 0.
  bool try_to_lead(const std::vector<std::string>& addresses, bool must_lead) {
    Listener listener;
    for (const std::uint16_t port : first().ports) {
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
                    format_endpoint(addresses[0], first().ports[0]), listener.error.message());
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
                 describe(first()));
  }

  // NOLINTNEXTLINE(cppcoreguidelines-avoid-reference-coroutine-parameters): the caller awaits it.
  awaitable<bool> try_to_join(const Endpoint& endpoint, std::vector<std::string> addresses) {
    const bool is_users_first = search_.is_first && &endpoint == &first();
    for (const std::string& address : addresses) {
      for (const std::uint16_t port : endpoint.ports) {
        if (wanted_.expired()) co_return false;
        const Dialed dialed = co_await dial(&cluster_, join_, address, port);
        last_error_ =
            dialed.outcome == Dialed::kAnotherJob ? "another job is there" : dialed.reason;
        if (dialed.outcome == Dialed::kNoConnection) break;  // Its other ports are no better.
        throw_if_hopeless(dialed, format_endpoint(endpoint.host, port),
                          is_users_first && endpoint.ports.size() == 1);
        if (!dialed.link) continue;
        const bool has_joined = co_await enter(dialed.link, address, is_users_first);
        if (has_joined) co_return true;
      }
    }
    co_return false;
  }

  void throw_if_hopeless(const Dialed& dialed, const std::string& where, bool is_only_place) const {
    if (dialed.outcome == Dialed::kImpostor) {
      throw Error(kExitUsage,
                  "what answers at {} does not have the job's secret. Check the address.", where);
    }
    if (dialed.outcome == Dialed::kRefusal ||
        (dialed.outcome == Dialed::kAnotherJob && is_only_place)) {
      throw Error(kExitUsage, "cannot join at {}: {}", where, dialed.reason);
    }
    if (dialed.outcome == Dialed::kNothingListens && search_.ends_if_nothing_listens) {
      throw Error(kExitLauncherFailed, "nothing listens at {}.", where);
    }
    // A launcher of this job may be frozen there, if the job has other addresses.
    const bool is_stranger =
        dialed.outcome == Dialed::kGarbage ||
        (dialed.outcome == Dialed::kSilence && is_port_taken_ && search_.endpoints.size() == 1);
    if (is_stranger && is_only_place) throw busy_port();
  }

  // A launcher that is not the leader says where the leader is.
  awaitable<bool> enter(LinkPtr link, std::string address, bool is_users_first) {
    if (listeners_.on_listening) co_await listen_for_peers(address);
    for (int redirects = 0; listeners_.introduce; ++redirects) {
      if (wanted_.expired()) co_return false;
      link->send(listeners_.introduce());
      const Link::Received answer = co_await link->receive_handshake();
      if (as<proto::Admitted>(answer) != nullptr) break;
      if (const auto* ending = as<proto::Ending>(answer)) {
        throw Error(kExitUsage, "{}", ending->headline.value_or(""));
      }
      has_found_job_ = true;
      last_error_ = "the job is choosing a new leader";
      const auto* redirect = as<proto::Redirect>(answer);
      if (redirect == nullptr || redirect->port == 0 || redirects > 0) co_return false;
      address = redirect->address;
      const Dialed dialed = co_await dial(&cluster_, join_, address, redirect->port);
      if (!dialed.link) co_return false;
      link = dialed.link;
      is_users_first = false;
    }
    if (wanted_.expired()) co_return false;
    listeners_.on_joined(link, is_users_first ? std::nullopt : std::optional(address));
    co_return true;
  }

  // It takes one of the user's endpoints if it can, so that a new node can find the job there.
  awaitable<void> listen_for_peers(std::string address_of_peer) {
    std::vector<Endpoint> places = search_.endpoints;
    for (Endpoint& place : places) place.host = cluster_.local_address.value_or(place.host);
    const std::string routed = own_address_towards(address_of_peer).value_or(address_of_peer);
    places.push_back({cluster_.local_address.value_or(routed), {0}});
    places.push_back({routed, {0}});
    for (const Endpoint& place : places) {
      const std::vector<std::string> addresses = co_await resolve_in_background(place.host);
      for (const std::string& address : addresses) {
        if (is_loopback(address) && !is_loopback(address_of_peer)) continue;
        for (const std::uint16_t port : place.ports) {
          Listener listener = try_to_listen(address, port);
          if (!listener.socket) continue;
          if (!wanted_.expired()) std::exchange(listeners_.on_listening, {})(std::move(listener));
          co_return;
        }
      }
    }
    throw Error(kExitLauncherFailed,
                "cannot listen on {}, where the other launchers would reach this one. Name this "
                "node's address with --local-addr.",
                routed);
  }

  const Endpoint& first() const { return search_.endpoints.at(0); }
  static std::string describe(const Endpoint& endpoint) {
    return format_endpoint(endpoint.host, endpoint.ports.at(0));
  }

  const ClusterOptions& cluster_;
  proto::Join join_;
  Search search_;
  RendezvousListeners listeners_;
  std::weak_ptr<void> wanted_;
  std::string last_error_;
  bool is_port_taken_ = false;
  bool has_stale_address_ = false;
  bool has_found_job_ = false;
};

}  // namespace

std::shared_ptr<void> start_rendezvous(boost::asio::io_context& io, const ClusterOptions& cluster,
                                       proto::Join join, Search search,
                                       RendezvousListeners listeners) {
  const auto wanted = std::make_shared<char>();
  start_task(io, Rendezvous::run(std::make_unique<Rendezvous>(
                     cluster, std::move(join), std::move(search), std::move(listeners), wanted)));
  return wanted;
}

}  // namespace ddplaunch
