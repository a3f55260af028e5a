#pragma once

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/awaitable.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <chrono>
#include <exception>

namespace ddplaunch {

// Makes an operation return its error instead of throwing it.
inline constexpr auto kWithError = boost::asio::as_tuple(boost::asio::use_awaitable);

// An exception from the task propagates out of the event loop, as from any other handler.
template <class Executor>
void start_task(Executor&& where, boost::asio::awaitable<void> task) {
  co_spawn(where, std::move(task), [](const std::exception_ptr& thrown) {
    if (thrown) std::rethrow_exception(thrown);
  });
}

inline boost::asio::awaitable<void> pause_for(std::chrono::milliseconds duration) {
  boost::asio::steady_timer timer(co_await boost::asio::this_coro::executor, duration);
  co_await timer.async_wait(kWithError);
}

}  // namespace ddplaunch
