#pragma once

#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/csrc/profiler/unwind/unwind.h>

// LibTorch's profiler and its names for stack frames. Neither has a public C++ interface.
namespace ddplaunch {

namespace kineto = torch::autograd::profiler;
namespace unwind = torch::unwind;
using torch::profiler::impl::ActivityType;
using torch::profiler::impl::ProfilerConfig;
using torch::profiler::impl::ProfilerState;

}  // namespace ddplaunch
