#include "worker/runtime/host_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <cstdlib>

#include "common/units.h"

namespace ddplaunch {
namespace {

class AlignedMalloc final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
    const std::size_t padded = bytes + c10::gAlignment;
    auto* block = static_cast<unsigned char*>(padded > bytes ? std::malloc(padded) : nullptr);
    if (block == nullptr) c10::profiledCPUMemoryReporter().OutOfMemory(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "the host has no ",
                     format_bytes(static_cast<std::int64_t>(bytes)), " left for a tensor.");
    // The byte before the tensor says where the block starts.
    const auto shift = c10::gAlignment - reinterpret_cast<std::uintptr_t>(block) % c10::gAlignment;
    unsigned char* data = block + shift;
    data[-1] = static_cast<unsigned char>(shift);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* untyped) {
    if (untyped == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(untyped);
    auto* data = static_cast<unsigned char*>(untyped);
    std::free(data - data[-1]);
  }
};

}  // namespace

void reuse_host_tensors_memory() {
  static auto* const only = new AlignedMalloc;  // Never destroyed, as static tensors outlive it.
  c10::SetCPUAllocator(only);
}

}  // namespace ddplaunch
