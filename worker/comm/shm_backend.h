#pragma once

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "worker/comm/rendezvous.h"
#include "worker/comm/shm_exchange.h"

namespace ddplaunch {

// All-reduce, reduce-scatter, broadcast, all-gather and barrier through shared memory, for CPU
// ranks on one host. They run on the calling thread, as the work is all the CPU's and no other
// thread has a core. Gloo does everything else.
class ShmBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  // Collective. Throws Error on every rank if any cannot share memory with rank 0.
  static c10::intrusive_ptr<ShmBackend> connect(const Rendezvous& rendezvous,
                                                c10::intrusive_ptr<c10d::Backend> gloo);

  ShmBackend(ShmExchange exchange, c10::intrusive_ptr<c10d::Backend> gloo,
             std::chrono::milliseconds timeout);

  void note_progress() { exchange_.note_progress(); }

  // As c10d's coalesced reduce-scatter, all-gather and all-reduce, but with no copy and no padding:
  // pieces are as Cut has them. The tensors are contiguous, and of one floating dtype for a sum.
  void reduce_pieces(std::string call, const Tensors& wholes, const Tensors& pieces);
  void gather_pieces(std::string call, const Tensors& wholes, const Tensors& pieces);
  void add_up(std::string call, const Tensors& wholes);

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return "shm"; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return gloo_->reduce(tensors, options);
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return gloo_->gather(outputs, inputs, options);
  }
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return gloo_->scatter(outputs, inputs, options);
  }
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return gloo_->reduce_scatter(outputs, inputs, options);
  }
  WorkPtr send(Tensors& tensors, int to_rank, int tag) override {
    return gloo_->send(tensors, to_rank, tag);
  }
  WorkPtr recv(Tensors& tensors, int from_rank, int tag) override {
    return gloo_->recv(tensors, from_rank, tag);
  }

 private:
  ShmExchange exchange_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::chrono::milliseconds timeout_;
};

}  // namespace ddplaunch
