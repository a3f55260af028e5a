// Ways for one rank to end, or to keep the others waiting.

#include <dlfcn.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "tests/integration/scenarios/scenario.h"

namespace {

[[gnu::no_sanitize("undefined")]] void write_through(volatile int* pointer) { *pointer = 1; }

// NOLINTNEXTLINE(misc-no-recursion)
std::int64_t descend(std::int64_t depth) { return depth < 0 ? 0 : 1 + descend(depth + 1); }

void wait_for_nothing() {
  while (true) pause();
}

struct Unreadable : torch::data::Dataset<Unreadable> {
  torch::data::Example<> get(std::size_t index) override {
    if (index == 1) throw std::runtime_error("sample is unreadable");
    return {torch::ones(1), torch::ones(1)};
  }
  std::optional<std::size_t> size() const override { return 9; }
};

}  // namespace

// The last rank ends as the second argument says, while the others wait for it.
SCENARIO(last_rank_ends) {
  const rlimit no_core_file{};
  setrlimit(RLIMIT_CORE, &no_core_file);
  auto loader = ctx.loader(Unreadable(), {.global_batch_size = ctx.world_size(), .workers = 1});
  ctx.barrier();
  const auto& how = ctx.args().at(1);
  if (!is_last(ctx)) return static_cast<int>(ctx.sum(0));
  if (how == "throw") throw std::runtime_error("the disk is full");
  if (how == "libtorch") torch::ones(2).matmul(torch::ones(3));
  if (how == "dataset") loader.begin();
  if (how == "exit") std::exit(9);
  if (how == "segfault") write_through(static_cast<int*>(dlsym(RTLD_DEFAULT, "nothing")));
  if (how == "overflow") descend(0);
  if (how == "abort") std::abort();
  if (how == "stuck") wait_for_nothing();
  return std::stoi(how);
}

SCENARIO(rank_1_sticks_at_step_5) {
  for (; ctx.steps() < 9; ctx.step()) {
    if (ctx.rank() == 1 && ctx.steps() == 5) {
      std::cout << "sticking\n";
      wait_for_nothing();
    }
    ctx.barrier();
  }
  return 0;
}

SCENARIO(last_rank_is_slow) {
  for (; ctx.steps() < 400; ctx.step()) {
    if (is_last(ctx)) std::this_thread::sleep_for(std::chrono::milliseconds(8));  // The work.
    ctx.barrier();
  }
  return 0;
}

// Arguments: the first attempt that succeeds, and how the last rank fails until then.
SCENARIO(fail_until_attempt) {
  const char* count = std::getenv("TORCHELASTIC_RESTART_COUNT");
  const int attempt = count != nullptr ? std::stoi(count) : 0;
  std::cout << c10::str("attempt ", attempt, " sum ", ctx.sum(1), "\n");
  ctx.barrier();
  if (is_last(ctx) && attempt < std::stoi(ctx.args().at(1))) {
    const auto& how = ctx.args().at(2);
    if (how == "crash") std::raise(SIGKILL);
    if (how == "hang") wait_for_nothing();
    if (how == "permanent") throw ddplaunch::PermanentFailure("the data is damaged");
    return 2;
  }
  ctx.barrier();
  return 0;
}

SCENARIO(one_rank_calls_exit) {
  ctx.barrier();
  if (ctx.rank() == std::stoi(ctx.args().at(1))) std::exit(0);
  return 0;
}

// For longer than the collective timeout, and than a finished rank keeps its connections.
SCENARIO(last_rank_works_on_alone) {
  ctx.barrier();
  const bool others_wait = ctx.args().at(1) == "others_wait";
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(4500);
  while (is_last(ctx) && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // The work.
    if (others_wait) ctx.heartbeat();
  }
  if (others_wait) ctx.barrier();
  if (is_last(ctx)) ctx.log("score", 3);
  return 0;
}

SCENARIO(calls_differ) {
  if (ctx.is_main() && ctx.args().at(1) == "kind") ctx.barrier();
  ctx.all_reduce(torch::ones(ctx.is_main() ? 5 : 4));
  return 0;
}

// Gloo notices nothing, as the sizes are the same.
SCENARIO(last_rank_reduces_otherwise) {
  torch::nn::Linear net(1, 1);
  ctx.replicate(net);
  ctx.all_reduce(torch::ones(4), is_last(ctx) ? ddplaunch::Op::kMax : ddplaunch::Op::kSum);
  ctx.backward(net(torch::ones(1)).sum());
  return 0;
}

SCENARIO(exchange_for_ever) {
  const auto values = torch::zeros(100'000);
  ctx.barrier();
  std::cout << "running\n";
  while (true) ctx.all_reduce(values);
}
