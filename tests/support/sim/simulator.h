#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "tests/support/device_counts.h"
#include "tests/support/sim/ledger.h"

// What the simulator's files share.
namespace sim {

inline constexpr auto kType = c10::DeviceType::PrivateUse1;

void note(c10::DeviceIndex device, const std::function<void(Ledger&)>& change);
void count(std::int64_t DeviceCounts::* field, std::int64_t amount = 1);
bool is_pinned(const void* address);

// Allocates on the current device.
c10::Allocator* allocator();
void grow(const c10::Storage& storage, std::size_t bytes);

// A CPU tensor over the same memory.
at::Tensor on_host(const at::Tensor& tensor);

// Another tensor at the same address, which does not keep the memory.
at::Tensor by_address(const at::Tensor& tensor);

struct Capture {
  std::vector<std::function<void()>> work;
  std::vector<std::shared_ptr<void>> memory;  // What was allocated meanwhile stays with the graph.
};
// Null unless a graph is being captured.
Capture*& running_capture();
// Returns a function that gives all device memory its present content back.
std::function<void()> save_all_memory();
// Throws unless the tensor's memory is allocated.
void require_allocated(const at::Tensor& tensor);

// SIM_FAULT="RANK OPERATOR FAULT" has that operator go wrong on that rank. FAULT is `hang`, `stop`,
// `stray` (it touches device 0) or `corrupt` (it changes the first value of `result`).
void inject_fault(std::string_view operator_name, const at::Tensor& result);

}  // namespace sim
