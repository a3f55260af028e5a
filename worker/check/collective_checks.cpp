#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "worker/check/self_check.h"
#include "worker/comm/collectives.h"
#include "worker/comm/exchanges.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// Transports choose their algorithm by size. An odd length makes the ranks' parts uneven.
constexpr std::array<std::int64_t, 2> kCheckedLengths{3, 300'001};

// Small whole numbers that differ by rank and by position, so that any order of adding is exact.
at::Tensor pattern(std::int64_t length, int rank) {
  return ((at::arange(length) * 7 + std::int64_t{rank} * 13) % 251).to(at::kFloat);
}

template <class Check>
void on_host_and_device(const ProcessGroup& group, Check check) {
  for (const std::int64_t length : kCheckedLengths) {
    check(c10::Device(c10::kCPU), length);
    if (!group.device().is_cpu()) check(group.device(), length);
  }
}

void require_values(std::string_view call, const at::Tensor& result, const at::Tensor& expected,
                    double tolerance = 0) {
  const at::Tensor actual = result.cpu();
  if (actual.sizes() != expected.sizes()) {
    throw Error("{} gave {} values in place of {}.", call, actual.numel(), expected.numel());
  }
  const at::Tensor wrong = at::isclose(actual, expected, tolerance, 0).logical_not().nonzero();
  if (wrong.numel() == 0) return;
  const auto first = wrong[0].item<std::int64_t>();
  throw Error(
      "{} on {} gave {} wrong values: number {} is {} and should be {}. Do not train on this "
      "machine until that is explained; on GPUs, try NCCL_P2P_DISABLE=1 and NCCL_DEBUG=INFO.",
      describe_call(call, result.numel(), result.scalar_type()), result.device().str(),
      wrong.numel(), first, actual[first].item<double>(), expected[first].item<double>());
}

}  // namespace

void check_all_reduce(const ProcessGroup& group) {
  on_host_and_device(group, [&](c10::Device device, std::int64_t length) {
    at::Tensor sum = pattern(length, 0);
    at::Tensor least = sum;
    at::Tensor most = sum;
    for (int rank = 1; rank < group.size(); ++rank) {
      const at::Tensor theirs = pattern(length, rank);
      sum = sum + theirs;
      least = at::minimum(least, theirs);
      most = at::maximum(most, theirs);
    }
    const auto reduced = [&](Op op, at::ScalarType dtype = at::kFloat) {
      at::Tensor values = pattern(length, group.rank()).to(dtype).to(device);
      all_reduce(group, values, op);
      return values;
    };
    require_values("all_reduce (sum)", reduced(Op::kSum), sum);
    require_values("all_reduce (sum)", reduced(Op::kSum, at::kLong), sum.to(at::kLong));
    require_values("all_reduce (min)", reduced(Op::kMin), least);
    require_values("all_reduce (max)", reduced(Op::kMax), most);
    require_values("all_reduce (mean)", reduced(Op::kMean), sum / group.size(), 1e-6);
  });
}

void check_broadcast(const ProcessGroup& group) {
  on_host_and_device(group, [&](c10::Device device, std::int64_t length) {
    for (const int root : {0, group.size() - 1}) {
      const at::Tensor values = pattern(length, group.rank()).to(device);
      broadcast(group, values, root);
      require_values(fmt::format("broadcast (from {})", root), values, pattern(length, root));
    }
  });
}

void check_all_gather(const ProcessGroup& group) {
  on_host_and_device(group, [&](c10::Device device, std::int64_t total) {
    const auto part_of = [&](int rank) { return pattern(total / group.size() + rank % 3, rank); };
    int rank = 0;
    for (const at::Tensor& part : all_gather(group, part_of(group.rank()).to(device))) {
      require_values(fmt::format("all_gather (rank {}'s part)", rank), part, part_of(rank));
      ++rank;
    }
  });
}

void check_barrier(const ProcessGroup& group) {
  // Each rank times itself, because the clocks of two hosts may differ. The last rank starts its
  // delay after all ranks have started their clocks, so no rank may leave before the delay is over.
  constexpr std::chrono::milliseconds kDelay(20);
  const auto start = std::chrono::steady_clock::now();
  all_gather(group, std::string());
  if (group.rank() == group.size() - 1) std::this_thread::sleep_for(kDelay);
  barrier(group);
  if (std::chrono::steady_clock::now() - start < kDelay * 0.9) {
    throw Error("the barrier let this rank pass before rank {} had reached it.", group.size() - 1);
  }
}

void check_groups(World& world) {
  // With fewer ranks, a half would have nobody to send to.
  const int halves = world.group().size() < 4 ? 1 : 2;
  const int own = world.group().rank();
  const ProcessGroup& group = world.split(own % halves, -own, "subgroup");
  on_host_and_device(group, [&](c10::Device device, std::int64_t length) {
    const auto part_for = [&](int rank, const at::Tensor& values) {
      return values.tensor_split(group.size()).at(static_cast<std::size_t>(rank));
    };
    const at::Tensor values = pattern(length, own).to(device);
    at::Tensor sum = at::zeros({length});
    int rank = 0;
    for (const at::Tensor& part : all_to_all(group, values.tensor_split(group.size()))) {
      const at::Tensor theirs = pattern(length, group.world_rank(rank++));
      require_values("all_to_all", part, part_for(group.rank(), theirs));
      sum += theirs;
    }
    require_values("reduce_scatter", reduce_scatter(group, values, Op::kSum),
                   part_for(group.rank(), sum));
    const int partner = group.rank() + (group.rank() % 2 == 0 ? 1 : -1);
    if (partner > group.rank() && partner < group.size()) send(group, values, partner);
    if (partner > group.rank()) return;
    receive(group, values, partner);
    require_values("receive", values, pattern(length, group.world_rank(partner)));
  });
}

proto::AllReduceTime time_all_reduce(const ProcessGroup& group, std::int64_t bytes) {
  const int rounds = bytes < (1 << 20) ? 101 : 7;
  const at::Tensor values = at::zeros({bytes / 4}, at::dtype(at::kFloat).device(group.device()));
  barrier(group);
  std::vector<double> seconds;
  for (int round = 0; round < rounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    all_reduce(group, values, Op::kSum);
    synchronize(group.device());
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  return {.bytes = bytes, .seconds = seconds[seconds.size() / 2]};
}

}  // namespace ddplaunch
