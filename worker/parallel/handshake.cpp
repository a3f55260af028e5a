#include "worker/parallel/handshake.h"

#include <algorithm>
#include <ranges>

#include "common/random.h"
#include "worker/comm/collectives.h"
#include "worker/device/graph.h"

namespace ddplaunch {
namespace {

// The host waits for a sum only if it is this many steps ahead, so the device never runs dry.
constexpr std::size_t kStepsAhead = 2;

enum Signal : std::uint8_t {
  kCalls,
  kCollectiveNodes,
  kPlacesOfGradients,
  kScaleOnDevice,
  kGenerator,
  kNonFinite,
  kCallsInSubgroups,
  kWeightInTensorGroup,
  kFirstControlFlag,
};

constexpr std::uint64_t kDigestModulus = std::uint64_t{1} << 40U;

// If the digest is equal on a group's ranks, their terms add up to 0. So one sum over the world
// compares within any number of groups.
std::uint64_t term_for(const ProcessGroup& group, std::uint64_t digest) {
  return derive_seed(digest, 0) *
         static_cast<std::uint64_t>(group.rank() == 0 ? 1 - group.size() : 1);
}

std::int64_t term_of_subgroups_calls(const World& world) {
  std::uint64_t sum = 0;
  for (const ProcessGroup& group : world.groups() | std::views::drop(1)) {
    sum +=
        term_for(group, static_cast<std::uint64_t>(group.checker().digest() + group.members().id));
  }
  return static_cast<std::int64_t>(sum % kDigestModulus);
}

std::int64_t term_of_weight(const ProcessGroup* tensor_group, double weight) {
  if (tensor_group == nullptr) return 0;
  const std::uint64_t digest = std::hash<double>()(weight) + tensor_group->members().id;
  return static_cast<std::int64_t>(term_for(*tensor_group, digest) % kDigestModulus);
}

}  // namespace

std::vector<std::int64_t> Handshake::own_signals(const Facts& facts) {
  std::vector<std::int64_t> own{group_.checker().digest(),
                                facts.collective_nodes,
                                facts.places_of_gradients,
                                facts.has_scale_on_device ? 1 : 0,
                                is_capturing() ? 0 : random_.digest_if_drawn(),
                                !is_capturing() && finite_check_.has_finding() ? 1 : 0,
                                term_of_subgroups_calls(world_),
                                term_of_weight(world_.mesh().tensor(), facts.weight)};
  if (control_.read) std::ranges::copy(control_.read(), std::back_inserter(own));
  return own;
}

Handshake::Result Handshake::check(const std::vector<std::int64_t>& own,
                                   std::span<const std::int64_t> sums) {
  const auto is_equal = [&](Signal signal) { return sums[signal] == own[signal] * group_.size(); };
  const auto cancels = [&](Signal signal) {
    return static_cast<std::uint64_t>(sums[signal]) % kDigestModulus == 0;
  };
  if (sums.size() > kFirstControlFlag) {
    std::ranges::copy(sums.subspan(kFirstControlFlag), control_.totals.emplace().begin());
  }
  if (!is_equal(kCalls)) {
    throw Error(
        "the ranks are out of step: since the last backward, those of two nodes have made "
        "different collective calls. Every rank must make the same ones, with tensors of one size "
        "and dtype. On one node, ddplaunch names the calls.");
  }
  if (!cancels(kCallsInSubgroups)) {
    throw Error(
        "the ranks are out of step: since the last backward, the members of a group have made "
        "different collective calls in it. All must make the same ones, with tensors of one size "
        "and dtype. On one node, ddplaunch names the group and the calls.");
  }
  if (!cancels(kWeightInTensorGroup)) {
    throw Error(
        "the ranks of a tensor group give ctx.backward different weights, but they work on the "
        "same samples. Take the batch from ctx.loader or ctx.scatter, and count its samples.");
  }
  if (!is_equal(kScaleOnDevice)) {
    throw Error(
        "some ranks call the loss scaler's backward where others call ctx.backward. Call the "
        "scaler's on every rank, also where the weight is 0.");
  }
  random_.warn_if_equal(own[kGenerator], sums[kGenerator]);
  return {.totals = {},
          .have_same_nodes = is_equal(kCollectiveNodes),
          .have_same_places = is_equal(kPlacesOfGradients),
          .has_found_non_finite = sums[kNonFinite] > 0};
}

Handshake::Result Handshake::run(std::vector<std::int64_t> counts, const Facts& facts,
                                 const char* caller) {
  const std::vector<std::int64_t> own = own_signals(facts);
  const std::size_t first_signal = counts.size();
  counts.insert(counts.end(), own.begin(), own.end());
  all_reduce(group_, counts, Op::kSum, caller);
  Result result = check(own, std::span(counts).subspan(first_signal));
  counts.resize(first_signal);
  result.totals = std::move(counts);
  return result;
}

// A double holds the sum of 8192 digests exactly.
std::vector<double> Handshake::begin(const Facts& facts) {
  const auto& own = pending_.emplace_back(own_signals(facts), control_.times_served).own;
  return {own.begin(), own.end()};
}

std::optional<Handshake::Result> Handshake::end(const at::Tensor& sums) {
  pending_.back().sums.emplace(sums);
  if (control_.read && !control_.totals) control_.totals.emplace();
  if (pending_.size() <= kStepsAhead) return std::nullopt;
  const Pending oldest = std::move(pending_.front());
  pending_.pop_front();
  if (!oldest.sums) return std::nullopt;
  const at::Tensor integers = oldest.sums->values().to(at::kLong);
  // A request that has been served since must not be served again.
  const std::size_t count =
      oldest.times_served == control_.times_served ? oldest.own.size() : +kFirstControlFlag;
  return check(oldest.own, {integers.const_data_ptr<std::int64_t>(), count});
}

}  // namespace ddplaunch
