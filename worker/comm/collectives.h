#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/comm/objects.h"
#include "worker/comm/process_group.h"

// Collectives that behave alike on every backend. `caller` is the name that errors give to the
// collective, such as "ctx.sum".
namespace ddplaunch {

// These take dense tensors with any strides. When a call returns, a host tensor holds the result,
// and a device's current stream waits for it.
void all_reduce(const ProcessGroup& group, const at::Tensor& tensor, Op op);
void broadcast(const ProcessGroup& group, const at::Tensor& tensor, int root);
Tensors all_gather(const ProcessGroup& group, const at::Tensor& tensor);
void barrier(const ProcessGroup& group);
// Copies rank 0's values, in a few collectives however many tensors there are.
void broadcast_from_main(const ProcessGroup& group, const Tensors& tensors);

// These are Backend's calls of the same names, for tensors that may differ in dtype and device.
// With `in_bfloat16`, wider floating-point values are sent as bfloat16.
PendingReduction start_all_reduce(const ProcessGroup& group, const std::string& caller,
                                  Tensors flat_tensors, bool in_bfloat16);
PendingReduction start_reduce_scatter(const ProcessGroup& group, const std::string& caller,
                                      Tensors full_tensors, bool in_bfloat16);
PendingAllGather start_all_gather(const ProcessGroup& group, const std::string& caller,
                                  const Tensors& shards, const std::vector<std::int64_t>& sizes);
// Only in shared memory. Each full tensor holds this rank's shard. It gets values [first, first +
// count) of every other rank's shard.
void all_gather_range(const ProcessGroup& group, const char* caller, const Tensors& full_tensors,
                      std::int64_t first, std::int64_t count);
// This rank's shard of each of rank 0's tensors, on the tensor's device. It may overwrite them.
Tensors scatter_from_main(const ProcessGroup& group, const Tensors& full_tensors);
// This rank's shard, which is a view if `full` is contiguous. It does not communicate.
at::Tensor local_shard(const ProcessGroup& group, const at::Tensor& full);

void all_reduce(const ProcessGroup& group, std::vector<std::int64_t>& numbers, Op op,
                const char* caller);
void all_reduce(const ProcessGroup& group, std::vector<double>& numbers, Op op, const char* caller);
std::vector<std::string> all_gather(const ProcessGroup& group, std::string text);
std::string broadcast(const ProcessGroup& group, std::string text, int root, const char* caller);

template <class Object>
std::vector<Object> all_gather_object(const ProcessGroup& group, const Object& object) {
  std::vector<Object> objects;
  for (const std::string& text : all_gather(group, encode_object(object))) {
    objects.push_back(decode_object<Object>(text));
  }
  return objects;
}

// Runs `work` on every rank. If it throws an Error on any, all ranks return the lowest rank's.
std::optional<Error> first_error(const ProcessGroup& group, const std::function<void()>& work);
// The same, but all ranks throw that Error.
void fail_together(const ProcessGroup& group, const std::function<void()>& work);

// Whether each of the numbers, which must not be negative, differs between any two ranks.
std::vector<bool> differ_between_ranks(const ProcessGroup& group, std::vector<std::int64_t> numbers,
                                       const char* caller);

// Throws on each rank whose `facts` differ from rank 0's, with the first difference and `fix`.
void require_same_as_main(const ProcessGroup& group, const std::vector<std::string>& facts,
                          std::string_view subject, std::string_view fix);

// Throws Error unless the tensor is dense, and on the host or on one of this rank's devices.
void require_usable(const ProcessGroup& group, const at::Tensor& tensor, const char* collective);
// The tensor's values in an order that is the same on every rank. They may be a copy.
at::Tensor row_major(const at::Tensor& tensor);
// Runs `change` on those values, and puts them back into the tensor.
void change_in_place(const at::Tensor& tensor,
                     const std::function<void(const at::Tensor&)>& change);

// As in "broadcast (from 0) of 8 x Float".
std::string describe_call(std::string_view collective, std::int64_t values, at::ScalarType dtype);

}  // namespace ddplaunch
