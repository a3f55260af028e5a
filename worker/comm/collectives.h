#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/comm/group.h"

// Collectives that behave alike on every backend, for dense tensors of any layout. When one
// returns, a host tensor holds the result, and a device's current stream is ordered after it.
namespace ddplaunch {

void all_reduce(const Group& group, const at::Tensor& tensor, Op op);
void broadcast(const Group& group, const at::Tensor& tensor, int root);
std::vector<at::Tensor> all_gather(const Group& group, const at::Tensor& tensor);
void barrier(const Group& group);

// Rank 0's values, in few collectives however many tensors there are.
void broadcast_from_main(const Group& group, const std::vector<at::Tensor>& tensors);

// `caller` is what the user knows the call as, such as ctx.sum.
void all_reduce(const Group& group, std::vector<std::int64_t>& numbers, Op op, const char* caller);
void all_reduce(const Group& group, std::vector<double>& numbers, Op op, const char* caller);
std::vector<std::string> all_gather(const Group& group, std::string text);
std::string broadcast(const Group& group, std::string text, int root, const char* caller);

// Runs `work` on every rank. If it throws an Error on any, all return the first such rank's.
std::optional<Error> first_error(const Group& group, const std::function<void()>& work);
// The same, but all throw it.
void fail_together(const Group& group, const std::function<void()>& work);

// On a rank whose `facts` are not rank 0's, throws an Error with the first that differs and `fix`.
void require_same_as_main(const Group& group, const std::vector<std::string>& facts,
                          std::string_view subject, std::string_view fix);

}  // namespace ddplaunch
