#include "worker/parallel/health.h"

#include <ATen/ATen.h>

#include <set>
#include <utility>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// By then a GPU has computed the checksums, unless the host is far ahead of it.
constexpr int kStepsUntilComparison = 3;

}  // namespace

Stragglers::Period HealthCheck::take_period() {
  using Seconds = std::chrono::duration<double>;
  const auto now = std::chrono::steady_clock::now().time_since_epoch() - status_.time_waited();
  const auto device_total = time_waited_for_device();
  const Seconds worked = now - std::exchange(work_clock_, now);
  const Seconds on_device = device_total - std::exchange(waited_for_device_, device_total);
  return {.host_seconds = (worked - on_device).count(), .device_seconds = on_device.count()};
}

void HealthCheck::on_step(std::int64_t step) {
  if (group_.size() == 1) return;
  if (!pending_ && (step == 1 || step == 10 || step % 100 == 0)) pending_ = start_checksums(step);
  if (!pending_ || pending_->steps_left-- > 0) return;
  const Checksums due = std::move(*pending_);
  pending_.reset();
  compare(due);
}

HealthCheck::Checksums HealthCheck::start_checksums(std::int64_t step) const {
  const c10::Device device = group_.device();
  Checksums started{.step = step, .steps_left = device.is_cpu() ? 0 : kStepsUntilComparison};
  const at::Tensor none = at::zeros({}, at::device(device).dtype(at::kInt));
  Tensors sums;
  for (const Replica* replica : parallel_.replicas()) {
    if (!replica->options().check_drift) continue;
    for (const Parameter& parameter : replica->parameters()) {
      const ProcessGroup* copies = started.copies.emplace_back(parameter.layout().copies());
      sums.push_back(copies == nullptr ? none : checksum_of(parameter.tensor()).to(device));
      started.names.push_back(parameter.full_name());
      const ShardSpec* sharding = parameter.sharding();
      started.rates.push_back(sharding != nullptr ? static_cast<float>(sharding->latest_rate) : 0);
    }
  }
  if (!sums.empty()) started.sums.emplace(at::stack(sums));
  return started;
}

std::string HealthCheck::checksums_for(const ProcessGroup& group, const Checksums& due) const {
  std::string checksums;
  for (std::size_t index = 0; due.sums && index < due.rates.size(); ++index) {
    int sum = due.copies[index] == &group ? due.sums->values().const_data_ptr<int>()[index] : 0;
    if (&group == &group_) sum ^= static_cast<int>(std::hash<float>()(due.rates[index]));
    checksums.append(reinterpret_cast<const char*>(&sum), sizeof sum);
  }
  return checksums;
}

void HealthCheck::compare(const Checksums& due) {
  const std::int64_t last_step = std::exchange(last_step_, due.step);
  const std::string checksums = checksums_for(group_, due);
  const Stragglers::Period period = take_period();

  // One small all-reduce gives every rank the others' times, and a digest of their checksums.
  const auto ranks = static_cast<std::size_t>(group_.size());
  const auto own = static_cast<std::size_t>(group_.rank());
  std::vector<double> table(3 * ranks);
  table[own] = period.host_seconds;
  table[ranks + own] = period.device_seconds;
  table[2 * ranks + own] = static_cast<double>(std::hash<std::string>()(checksums) >> 12U);
  all_reduce(group_, table, Op::kSum, "ctx.step's checksum");

  if (group_.rank() == 0 && last_step > 0) {
    std::vector<Stragglers::Period> periods(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      periods[rank] = {.host_seconds = table[rank], .device_seconds = table[ranks + rank]};
    }
    for (const auto& warning : stragglers_.add(periods)) log_warning(warning);
  }
  const auto fail_in = [&](const ProcessGroup& group) {
    const std::vector<std::string> all = all_gather(group, checksums_for(group, due));
    const auto [majority, minority] = find_disagreement(all);
    const auto first_byte = std::ranges::mismatch(all[majority], all.at(minority)).in1;
    const auto index = static_cast<std::size_t>(first_byte - all[majority].begin()) / sizeof(int);
    const int culprit = group.world_rank(static_cast<int>(minority));
    throw RankError(
        culprit,
        Error(
            "the replicas have drifted apart between steps {} and {}: {} differs on rank {} from "
            "rank {}. Every rank must take the same optimizer steps at the same rate, and change "
            "weights alike. If they are meant to differ, replicate with {{.check_drift = false}}.",
            last_step, due.step, due.names.at(index), culprit,
            group.world_rank(static_cast<int>(majority))));
  };
  if (std::count(table.end() - group_.size(), table.end(), table.back()) != group_.size()) {
    fail_in(group_);
  }

  // A shard or a partition has its copies in a smaller group.
  std::set<const ProcessGroup*> compared{nullptr, &group_};
  for (const ProcessGroup* group : due.copies) {
    if (!compared.insert(group).second) continue;
    const auto digest = std::hash<std::string>()(checksums_for(*group, due)) >> 1U;
    if (differ_between_ranks(*group, {static_cast<std::int64_t>(digest)},
                             "ctx.step's checksum")[0]) {
      fail_in(*group);
    }
  }
}

}  // namespace ddplaunch
