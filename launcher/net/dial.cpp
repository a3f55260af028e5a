#include "launcher/net/dial.h"

#include <boost/asio/cancel_after.hpp>
#include <future>
#include <utility>

#include "common/network.h"
#include "common/secret.h"
#include "launcher/net/admission.h"
#include "launcher/net/tasks.h"

namespace ddplaunch {
namespace {

constexpr std::chrono::seconds kConnectTimeout(3);

Dialed without_hello(const Link::Received& received) {
  const auto* failure = std::get_if<Link::ReadFailure>(&received);
  if (failure != nullptr && *failure == Link::ReadFailure::kClosed) {
    return {Dialed::kClosed, "it does not answer"};
  }
  const bool is_silent = failure != nullptr && *failure == Link::ReadFailure::kTimeout;
  return {is_silent ? Dialed::kSilence : Dialed::kGarbage, "what listens there is no ddplaunch"};
}

}  // namespace

boost::asio::awaitable<Dialed> dial(const ClusterOptions* cluster, proto::Join join,
                                    std::string address, std::uint16_t port) {
  boost::system::error_code malformed;
  const boost::asio::ip::tcp::endpoint endpoint(boost::asio::ip::make_address(address, malformed),
                                                port);
  if (malformed) co_return Dialed{Dialed::kNoConnection, malformed.message()};
  boost::asio::ip::tcp::socket socket(co_await boost::asio::this_coro::executor);
  const auto [error] = co_await socket.async_connect(
      endpoint, boost::asio::cancel_after(kConnectTimeout, kWithError));
  if (error) {
    const bool is_refused = error == boost::asio::error::connection_refused;
    co_return Dialed{
        is_refused ? Dialed::kNothingListens : Dialed::kNoConnection,
        error == boost::asio::error::operation_aborted ? "it does not answer" : error.message()};
  }

  const auto link = std::make_shared<Link>(std::move(socket));
  const Link::Received first = co_await link->receive_handshake();
  const auto* hello = as<proto::Hello>(first);
  if (hello == nullptr) co_return without_hello(first);
  join.nonce = new_nonce();
  const Proofs proofs(*cluster, hello->nonce, join.nonce);
  join.proof = proofs.of_node;
  link->send(join);
  const Link::Received second = co_await link->receive_handshake();
  if (const auto* refusal = as<proto::Refusal>(second)) {
    co_return Dialed{refusal->is_for_another_job ? Dialed::kAnotherJob : Dialed::kRefusal,
                     refusal->reason};
  }
  const auto* welcome = as<proto::Welcome>(second);
  if (welcome == nullptr) co_return Dialed{Dialed::kClosed, "it does not answer"};
  if (!is_same_proof(welcome->proof, proofs.of_leader)) {
    co_return Dialed{Dialed::kImpostor, "it does not have the job's secret"};
  }
  co_return Dialed{Dialed::kWelcome, "", link};
}

boost::asio::awaitable<std::vector<std::string>> resolve_in_background(std::string host) {
  auto lookup = std::async(std::launch::async, resolve, host);
  while (lookup.wait_for(std::chrono::milliseconds(2)) != std::future_status::ready) {
    co_await pause_for(std::chrono::milliseconds(10));
  }
  co_return lookup.get();
}

}  // namespace ddplaunch
