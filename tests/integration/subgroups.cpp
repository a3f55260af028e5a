// A trainer for four ranks that uses process groups, which the public API does not offer.
// subgroups_test.cpp starts it.

#include <ddplaunch/context.h>
#include <ddplaunch/main.h>
#include <unistd.h>

#include "worker/comm/collectives.h"
#include "worker/runtime/runtime.h"

namespace ddplaunch {
namespace {

// Ranks 2 and 0 make one subgroup, in that order, and ranks 3 and 1 make the other.
int use_subgroups(Context& ctx) {
  World& world = detail::runtime_of(ctx).world;
  const bool is_odd = ctx.rank() % 2 == 1;
  const ProcessGroup& group = world.split(world.group(), is_odd ? 1 : 0, -ctx.rank());
  const std::string& mistake = ctx.args().at(0);
  const at::Tensor own = at::full({20'001}, ctx.rank() + 1.0, ctx.device());

  // The odd ranks make more calls than the even ones, and other calls.
  if (is_odd) {
    for (int call = 0; call < 5; ++call) all_reduce(group, own, Op::kSum);
    if (ctx.rank() == 3 && mistake == "hang") pause();
    if (ctx.rank() == 1 && mistake == "other_call") all_reduce(group, own, Op::kMax);
    barrier(group);
  } else {
    broadcast(group, own, 0);
  }
  // Only one of the two is split again, so the ranks then differ in how many groups they have.
  if (!is_odd) barrier(world.split(group, ctx.rank(), 0));
  const ProcessGroup& half = world.split(world.group(), ctx.rank() / 2, 0);
  const auto sum = at::stack(all_gather(half, own)).sum(0).min().item<double>();
  fmt::print("rank {} is number {} and has {:g} and {:g}\n", ctx.rank(), group.rank(),
             own.max().item<double>(), sum);
  return 0;
}

}  // namespace
}  // namespace ddplaunch

DDPLAUNCH_MAIN(ddplaunch::use_subgroups)
