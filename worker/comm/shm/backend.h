#pragma once

#include <chrono>
#include <memory>

#include "worker/comm/backend.h"
#include "worker/comm/shm/exchange.h"

namespace ddplaunch {

// Collectives through shared memory, for host tensors of ranks on one node. They run on the calling
// thread, because the ranks' threads already fill the cores.
class ShmBackend final : public Backend {
 public:
  // Collective over `members`, whose group is `gloo`. The result serves `sharers`, which are all
  // of them or those on this node. Throws Error on every member if any cannot share memory.
  static std::unique_ptr<Backend> connect(const Rendezvous& rendezvous, const GroupMembers& members,
                                          const GroupMembers& sharers, const C10dGroup& gloo);

  ShmBackend(C10dGroup gloo, ShmExchange exchange)
      : Backend(std::move(gloo)), exchange_(std::move(exchange)) {}

  void barrier(const std::string& call) override { exchange_.barrier(call); }
  void broadcast(const std::string& call, const at::Tensor& bytes, int root) override;
  void broadcast_coalesced(const std::string& call, const Tensors& tensors) override;
  void all_reduce_integers(const std::string& call, const at::Tensor& values, Op op) override {
    start_all_reduce(call, {values}, op);
  }
  PendingReduction start_all_reduce(const std::string& call, const Tensors& tensors,
                                    Op op) override;
  PendingReduction start_reduce_scatter(const std::string& call,
                                        const Tensors& full_tensors) override;
  Tensors scatter(const std::string& call, const Tensors& full_tensors) override;
  PendingAllGather start_all_gather(const std::string& call, const Tensors& shards,
                                    const std::vector<std::int64_t>& sizes) override;
  void all_gather_range(const std::string& call, const Tensors& full_tensors, std::int64_t first,
                        std::int64_t count);

  // A call costs almost nothing, so gradients are best reduced while they are in the cache.
  std::size_t max_bucket_bytes() const override { return std::size_t{1} << 20U; }
  void heartbeat() override { exchange_.heartbeat(); }

 private:
  ShmExchange exchange_;
};

}  // namespace ddplaunch
