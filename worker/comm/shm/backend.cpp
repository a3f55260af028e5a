#include "worker/comm/shm/backend.h"

#include <ATen/ATen.h>

#include <optional>

#include "common/cores.h"
#include "common/error.h"
#include "worker/comm/shard_range.h"
#include "worker/comm/shm/collectives.h"

namespace ddplaunch {
namespace {

std::vector<shm::Array> arrays_of(const Tensors& full_tensors, const Tensors& shards) {
  std::vector<shm::Array> arrays;
  arrays.reserve(full_tensors.size());
  for (std::size_t index = 0; index < full_tensors.size(); ++index) {
    arrays.push_back({.full = static_cast<std::byte*>(full_tensors[index].data_ptr()),
                      .values = full_tensors[index].numel(),
                      .dtype = full_tensors[index].scalar_type(),
                      .shard = static_cast<std::byte*>(shards[index].data_ptr())});
  }
  return arrays;
}

}  // namespace

std::unique_ptr<Backend> ShmBackend::connect(const Rendezvous& rendezvous,
                                             const GroupMembers& members,
                                             const GroupMembers& sharers, const C10dGroup& gloo) {
  const auto store = rendezvous.store_for(members.name + "/shm");
  const std::size_t bytes = ShmExchange::segment_bytes(sharers.size());
  const std::string address = fmt::format("address/{}", sharers.world_ranks[0]);
  std::optional<ShmSegment> segment;
  try {
    segment = sharers.rank == 0 ? ShmSegment::create(bytes, 0)
                                : ShmSegment::open(store->get_to_str(address), bytes, sharers.rank);
  } catch (const Error& error) {
    store->compareSet("error", "",
                      fmt::format("rank {}: {}", rendezvous.info().rank, error.what()));
  }
  if (sharers.rank == 0) store->set(address, segment ? segment->address() : "");
  Backend(gloo).barrier("start-up");
  if (!segment || store->check({"error"})) {
    throw Error(kExitUsage, "the ranks cannot share memory ({})", store->get_to_str("error"));
  }
  const bool core_for_each_rank = rendezvous.ranks_on_machine() <= usable_cores();
  return std::make_unique<ShmBackend>(
      gloo, ShmExchange(std::make_shared<ShmSegment>(std::move(*segment)), sharers.rank,
                        sharers.world_ranks, core_for_each_rank, rendezvous.timeout()));
}

void ShmBackend::broadcast(const std::string& call, const at::Tensor& bytes, int root) {
  shm::broadcast(exchange_, call, arrays_of({bytes}, {bytes}), root);
}

void ShmBackend::broadcast_coalesced(const std::string& call, const Tensors& tensors) {
  Tensors row_major;
  for (const at::Tensor& tensor : tensors) row_major.push_back(tensor.contiguous());
  shm::broadcast(exchange_, call, arrays_of(row_major, row_major), 0);
  // Also where the two are one tensor: the copy then only increments its version, as c10d does.
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    tensors[index].copy_(row_major[index]);
  }
}

PendingReduction ShmBackend::start_all_reduce(const std::string& call, const Tensors& tensors,
                                              Op op) {
  shm::all_reduce(exchange_, call, arrays_of(tensors, tensors), op);
  return [tensors] { return tensors; };
}

PendingReduction ShmBackend::start_reduce_scatter(const std::string& call,
                                                  const Tensors& full_tensors) {
  Tensors shards;
  for (const at::Tensor& full : full_tensors) {
    shards.push_back(at::empty(
        {ShardRange(full.numel(), exchange_.rank(), exchange_.ranks()).count}, full.options()));
  }
  shm::reduce_scatter(exchange_, call, arrays_of(full_tensors, shards));
  return [shards = std::move(shards)] { return shards; };
}

// Nothing crosses a network here, so every rank may as well read everything.
Tensors ShmBackend::scatter(const std::string& call, const Tensors& full_tensors) {
  shm::broadcast(exchange_, call, arrays_of(full_tensors, full_tensors), 0);
  Tensors shards;
  for (const at::Tensor& full : full_tensors) {
    const ShardRange range(full.numel(), exchange_.rank(), exchange_.ranks());
    shards.push_back(full.view(-1).narrow(0, range.first, range.count).clone());
  }
  return shards;
}

// All the work waits for the full tensors. An early start would overlap nothing, and cost a copy.
PendingAllGather ShmBackend::start_all_gather(const std::string& call, const Tensors& shards,
                                              const std::vector<std::int64_t>& /*sizes*/) {
  return [this, call, shards](const Tensors& full_tensors) {
    if (!full_tensors.empty()) shm::all_gather(exchange_, call, arrays_of(full_tensors, shards));
  };
}

void ShmBackend::all_gather_range(const std::string& call, const Tensors& full_tensors,
                                  std::int64_t first, std::int64_t count) {
  shm::Arrays arrays = arrays_of(full_tensors, full_tensors);
  for (shm::Array& array : arrays) {
    array.shard += ShardRange(array.values, exchange_.rank(), exchange_.ranks()).first *
                   static_cast<std::int64_t>(c10::elementSize(array.dtype));
    array.first_in_shard = first;
    array.end_in_shard = first + count;
  }
  shm::all_gather(exchange_, call, arrays);
}

}  // namespace ddplaunch
