#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <functional>
#include <limits>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>
#include <vector>

#include "worker/comm/rendezvous.h"

namespace ddplaunch {

// Connects LibTorch's own transports. Each call is collective over the group's members.

using C10dGroup = c10::intrusive_ptr<c10d::ProcessGroup>;

// The result takes tensors on the host, and on devices of the type of `device`.
C10dGroup connect_gloo(const Rendezvous& rendezvous, const GroupMembers& members,
                       c10::Device device);

// The next two are defined in nccl.cpp, or in nccl_absent.cpp.

// The result serves one device on each rank. `name` is equal on all members, and new in the job.
C10dGroup connect_nccl(const Rendezvous& rendezvous, const GroupMembers& members,
                       const std::string& name, c10::Device device);
std::string nccl_version();

using Tensors = std::vector<at::Tensor>;

// Each of these finishes a collective that has been started. On a GPU, finishing makes the current
// stream wait, and does not block the host.
using PendingReduction = std::function<Tensors()>;
// The full tensors need no memory before this call. If all ranks pass none, it cancels the gather.
using PendingAllGather = std::function<void(const Tensors& full_tensors)>;

// Carries one group's collectives on one device. This class packs the tensors of a call into one
// buffer for Gloo or NCCL. ShmBackend overrides it, and needs neither a buffer nor padding.
//
// Unless a comment says otherwise, a call's tensors are contiguous and have one dtype. Shards are
// as ShardRange defines them. `call` describes the collective for errors.
class Backend {
 public:
  explicit Backend(C10dGroup group) : group_(std::move(group)) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void barrier(const std::string& call);
  virtual void broadcast(const std::string& call, const at::Tensor& bytes, int root);
  // From rank 0. The tensors may have any dtypes and strides.
  virtual void broadcast_coalesced(const std::string& call, const Tensors& tensors);
  // For a few integers on the host, where only the latency matters.
  virtual void all_reduce_integers(const std::string& call, const at::Tensor& values, Op op);
  // Takes flat tensors, and may overwrite them with the results. With one tensor it always does.
  virtual PendingReduction start_all_reduce(const std::string& call, const Tensors& tensors, Op op);
  // The result is this rank's shard of each sum. The inputs may be freed once this has returned.
  virtual PendingReduction start_reduce_scatter(const std::string& call,
                                                const Tensors& full_tensors);
  // Gives each rank its shard of rank 0's tensors, which may have any dtypes.
  virtual Tensors scatter(const std::string& call, const Tensors& full_tensors);
  // The full tensors have `sizes` values, and any dtypes. The shards must not change until the
  // gather is finished.
  virtual PendingAllGather start_all_gather(const std::string& call, const Tensors& shards,
                                            const std::vector<std::int64_t>& sizes);

  // Larger buckets of gradients would be slower.
  virtual std::size_t max_bucket_bytes() const { return std::numeric_limits<std::size_t>::max(); }
  // Restarts the timeout of the ranks that wait for this one, if the transport allows that.
  virtual void heartbeat() {}
  void shut_down() { group_->shutdown(); }

 protected:
  int rank() const { return group_->getRank(); }
  int size() const { return group_->getSize(); }

 private:
  C10dGroup group_;
};

// A complex tensor as twice as many real numbers, and any other tensor as it is.
at::Tensor real_values(const at::Tensor& tensor);

}  // namespace ddplaunch
