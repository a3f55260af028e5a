#include "worker/checkpoint/snapshots.h"

#include <cstring>

#include "common/free_memory.h"
#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/device/cuda_facts.h"
#include "worker/device/device.h"
#include "worker/formats/frozen.h"
#include "worker/formats/safetensors_file.h"
#include "worker/formats/shards.h"

namespace ddplaunch {
namespace {

constexpr const char* kSnapshotCall = "a snapshot";
// Snapshots leave the first fraction of the memory free, and are given up if under the second is.
constexpr double kFreeAfterGrowth = 0.10;
constexpr double kFreeAtAllTimes = 0.05;

std::int64_t spare_for_growth() { return spare_memory(kFreeAfterGrowth); }

// It fits a signed number.
std::uint64_t digest_of_path(const std::filesystem::path& path) {
  return std::hash<std::string>()(path.lexically_normal()) >> 1U;
}

}  // namespace

Snapshots::Snapshots(World& world, FileDescriptor file, int percent)
    : world_(world),
      group_(world.group()),
      file_(std::move(file)),
      memory_(file_, spare_for_growth),
      percent_(percent),
      budget_(percent, Clock::now()) {}

std::optional<FoundCheckpoint> Snapshots::find(const std::filesystem::path& directory) {
  if (!file_ || !restored_.insert(directory).second) return std::nullopt;
  if (!peers_) {
    peers_ = std::make_unique<SnapshotPeers>(world_, file_, spare_for_growth);
    // The first snapshot of this attempt must not overwrite the newest complete one.
    latest_.side = newest_complete(peers_->held(), group_.size(), {}).value_or(latest_).side;
    budget_ = {percent_, Clock::now()};
  }
  // Once this attempt has taken snapshots, those of the earlier attempts are overwritten.
  if (latest_.number > 0) return std::nullopt;
  // Nodes may know the directory under different names.
  const auto digest = digest_of_path(broadcast(group_, directory.string(), 0, kSnapshotCall));
  const auto snapshot = newest_complete(peers_->held(), group_.size(), digest);
  if (!snapshot) return std::nullopt;
  FoundCheckpoint found{.path = "a snapshot in memory",
                        .step = snapshot->step,
                        .world_size = snapshot->world_size,
                        .rank_is_new = group_.rank() >= snapshot->world_size,
                        .since_save = std::chrono::milliseconds(snapshot->milliseconds_since_save)};
  const auto unread = first_error(group_, [&] {
    const auto parts = parts_to_read(peers_->held(), *snapshot, group_.rank(), peers_->own_node());
    found.tensors = open(parts.value_or(std::vector<HeldPart>()));
  });
  if (!unread) return found;
  if (group_.rank() == 0) {
    log_warning(
        fmt::format("the snapshot of step {} is not used: {}.", found.step, unread->what()));
  }
  return std::nullopt;
}

StoredTensors Snapshots::open(const std::vector<HeldPart>& parts) const {
  std::map<int, std::shared_ptr<SnapshotClient>> clients;
  StoredTensors tensors;
  for (const auto& [node, part] : parts) {
    auto& client = clients[node];
    if (!client && node != peers_->own_node()) client = peers_->connect(node);
    const auto read = [this, client, start = NodeMemory::start_of(part)](std::uint64_t offset,
                                                                         std::span<char> into) {
      client ? client->read(start + offset, into) : memory_.read(start + offset, into);
    };
    for (auto& [key, tensor] : open_safetensors(read, part.bytes)) tensors[key] = std::move(tensor);
  }
  join_shards(tensors);
  unpack_frozen(tensors);
  return tensors;
}

bool Snapshots::is_due() {
  if (!peers_ || budget_.allows_every_step()) return peers_ != nullptr;
  if (peers_->is_copying()) return false;
  finish_copying();
  return budget_.allows(Clock::now());
}

void Snapshots::finish_copying() try {
  budget_.add_cost(peers_->finish_copying());
} catch (const Error& error) {
  trouble_ = error.what();
}

void Snapshots::take(bool can, const std::filesystem::path& directory, std::int64_t step,
                     Clock::duration since_save,
                     const std::function<RankFiles(const RankInfo&)>& collect) {
  if (!peers_) return;
  synchronize_stream(group_.device());  // This wait counts as the step's time, not the snapshot's.
  const auto start = Clock::now();
  // The previous snapshot must be safe on all nodes before the one before it is overwritten.
  group_.await([&] { finish_copying(); });
  const bool is_main = group_.rank() == 0;
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(since_save).count();
  const auto digest = static_cast<std::int64_t>(digest_of_path(directory));
  std::vector<std::int64_t> agreed{can ? 0 : 1, is_main ? milliseconds : 0, is_main ? digest : 0};
  all_reduce(group_, agreed, Op::kMax, kSnapshotCall);
  if (agreed[0] > 0) return;

  std::optional<RankFiles> files;
  try {
    files = collect(world_.info());
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    give_up(error);
    return;
  }
  const SnapshotFacts facts{.attempt = world_.info().restart_count,
                            .number = latest_.number + 1,
                            .step = step,
                            .directory = static_cast<std::uint64_t>(agreed[2]),
                            .milliseconds_since_save = agreed[1],
                            .world_size = group_.size(),
                            .side = static_cast<std::int16_t>(1 - latest_.side),
                            .has_shards = static_cast<std::int16_t>(files->has_shards)};
  // This also tells each rank that the parts that it copies are whole.
  const auto error = first_error(group_, [&] {
    try {
      write(*files, facts);
    } catch (const Error& own) {
      throw Error("on {}, {}.", host_name(), own.what());
    }
  });
  if (error) {
    give_up(*error);
    return;
  }
  latest_ = facts;
  peers_->start_to_copy(facts);
  const auto end = Clock::now();
  budget_.on_snapshot(end, end - start - memory_.take_time_of_growth());
}

void Snapshots::write(const RankFiles& files, const SnapshotFacts& facts) {
  if (trouble_) throw Error("{}", *trouble_);
  const RankInfo& info = world_.info();
  if (info.local_rank == 0 && Clock::now() > next_look_at_memory_) {
    if (spare_memory(kFreeAtAllTimes) < 0) throw Error("memory is short");
    next_look_at_memory_ = Clock::now() + std::chrono::seconds(1);
  }
  const auto pin = [&](std::span<char> memory) { return pin_host_memory(memory, group_.device()); };
  std::vector<SnapshotPart> parts;
  for (const auto& [kind, tensors] : {std::pair(SnapshotPart::kReplicated, &files.replicated),
                                      {SnapshotPart::kShared, &files.shared},
                                      {SnapshotPart::kOwn, &files.own}}) {
    const SafetensorsPlan plan(*tensors);
    const std::size_t head = plan.head.size();
    const SnapshotPart& part = parts.emplace_back(SnapshotPart{.facts = facts,
                                                               .bytes = head + plan.data_bytes,
                                                               .rank = info.rank,
                                                               .local_rank = info.local_rank,
                                                               .local_size = info.local_world_size,
                                                               .kind = kind});
    const std::span<char> memory = memory_.begin(part, pin);
    std::memcpy(memory.data(), plan.head.data(), head);
    for (const auto& field : plan.fields) {
      plan.copy_out(field, memory.data() + head + field.offset, memory_.is_pinned(part));
    }
  }
  for (const c10::Device device : group_.devices()) synchronize_stream(device);
  for (const SnapshotPart& part : parts) memory_.finish(part);
}

// Collective. No rank is copying.
void Snapshots::give_up(const Error& error) {
  for (const c10::Device device : group_.devices()) synchronize_stream(device);
  memory_.unmap();
  peers_->unmap();
  barrier(group_);
  if (world_.info().local_rank == 0) memory_.free_all();
  peers_.reset();
  file_ = {};
  if (group_.rank() != 0) return;
  log_warning(fmt::format(
      "snapshots in memory are given up, so a restart goes back to a checkpoint on disk. The "
      "cause: {} To run without them from the start, give --snapshot-percent 0.",
      error.what()));
}

}  // namespace ddplaunch
