#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string_view>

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

// SIM_FAULT="RANK OPERATOR FAULT" has that operator go wrong on that rank. FAULT is `hang`, `stop`,
// `stray` (it touches device 0) or `corrupt` (it changes the first value of `result`).
void inject_fault(std::string_view operator_name, const at::Tensor& result);

}  // namespace sim
