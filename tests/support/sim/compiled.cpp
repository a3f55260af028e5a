// Runs an exported model's code for CPUs over the device's memory, in place of code for GPUs.

#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner_cpu.h>
#include <torch/csrc/inductor/aoti_torch/tensor_converter.h>

#include "tests/support/sim/simulator.h"

namespace sim {
namespace {

using torch::inductor::AOTIModelContainerRunner;
using torch::inductor::AOTIModelContainerRunnerCpu;

class Runner final : public AOTIModelContainerRunnerCpu {
 public:
  Runner(const std::string& library, c10::Device device)
      : AOTIModelContainerRunnerCpu(library, 1, true), device_(device) {}

 protected:
  std::vector<at::Tensor> run_impl(std::vector<AtenTensorHandle>& handles,
                                   void* /*stream*/) override {
    auto inputs =
        torch::aot_inductor::alloc_tensors_by_stealing_from_handles(handles.data(), handles.size());
    std::vector<at::Tensor> lent;
    std::vector<at::Tensor> results = run_over(inputs, lent);
    std::vector<at::Tensor> copies(results.size());
    for (std::size_t index = 0; index < results.size(); ++index) {
      results[index] = place(results[index], inputs, lent, copies[index]);
    }
    if (running_capture() == nullptr) return results;
    for (at::Tensor& input : inputs) input = by_address(input);
    running_capture()->work.emplace_back([this, inputs, copies] {
      std::vector<at::Tensor> unused;
      const std::vector<at::Tensor> again = run_over(inputs, unused);
      for (std::size_t index = 0; index < again.size(); ++index) {
        if (copies[index].defined()) on_host(copies[index]).copy_(memory_of(again[index]));
      }
    });
    return results;
  }

 private:
  static at::Tensor memory_of(const at::Tensor& tensor) {
    return at::empty({0}, tensor.options()).set_(tensor.storage());
  }

  std::vector<at::Tensor> run_over(const std::vector<at::Tensor>& inputs,
                                   std::vector<at::Tensor>& lent) {
    for (const at::Tensor& input : inputs) {
      TORCH_CHECK(input.device() == device_, "code for ", device_, " got ", input.device());
      require_allocated(input);
      lent.push_back(on_host(input));
    }
    count(&DeviceCounts::launches);
    auto handles = torch::aot_inductor::unsafe_alloc_new_handles_from_tensors(lent);
    return AOTIModelContainerRunnerCpu::run_impl(handles, nullptr);
  }

  // A view of an input stays one, as FSDP depends on that.
  at::Tensor place(const at::Tensor& result, const std::vector<at::Tensor>& inputs,
                   const std::vector<at::Tensor>& lent, at::Tensor& copy) const {
    for (std::size_t index = 0; index < lent.size(); ++index) {
      if (!result.is_alias_of(lent[index])) continue;
      const std::int64_t offset = result.storage_offset() - lent[index].storage_offset();
      return inputs[index].as_strided(result.sizes(), result.strides(),
                                      inputs[index].storage_offset() + offset);
    }
    const at::Tensor memory = memory_of(result);
    const at::Tensor placed = at::empty_like(memory, device_);
    on_host(placed).copy_(memory);
    copy = by_address(placed);
    return placed.as_strided(result.sizes(), result.strides(), result.storage_offset());
  }

  c10::Device device_;
};

const torch::inductor::RegisterAOTIModelRunner registered(
    "sim",
    [](const std::string& library, std::size_t /*models*/, const std::string& device,
       const std::string& /*kernels*/,
       bool /*on_one_thread*/) -> std::unique_ptr<AOTIModelContainerRunner> {
      return std::make_unique<Runner>(library, c10::Device(device));
    });

}  // namespace
}  // namespace sim
