// The simulated devices themselves: their memory, their books and which one is current.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/support/sim/simulator.h"

namespace sim {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

struct Books {
  std::mutex mutex;
  std::array<Ledger, kDevices> ledgers;
  DeviceCounts counts;
  std::map<const void*, std::size_t> pinned_blocks;
  std::map<const void*, std::pair<std::weak_ptr<void>, std::size_t>> device_blocks;
};

// Never destroyed, since static tensors are freed later still.
Books& books() {
  static auto* const only = new Books;
  return *only;
}

thread_local DeviceIndex current = 0;

void make_context(DeviceIndex device) {
  note(device, [](Ledger& ledger) { ledger.has_context = true; });
}

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    auto* block =
        new Block{{c10::alloc_cpu(bytes), free_block}, static_cast<std::int64_t>(bytes), current};
    if (running_capture() != nullptr) running_capture()->memory.push_back(block->start);
    note(current, [&](Ledger& ledger) {
      books().device_blocks[block->start.get()] = {block->start, bytes};
      ledger.has_context = true;
      ledger.bytes += block->bytes;
      ledger.peak_bytes = std::max(ledger.peak_bytes, ledger.bytes);
    });
    return {block->start.get(), block, release, Device(kType, current)};
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    note(device, [&](const Ledger& ledger) {
      stats.allocated_bytes[0].current = ledger.bytes;
      stats.allocated_bytes[0].peak = ledger.peak_bytes;
    });
    return stats;
  }

  void resetPeakStats(DeviceIndex device) override {
    note(device, [](Ledger& ledger) { ledger.peak_bytes = ledger.bytes; });
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, Stream /*stream*/) override {}
  void resetAccumulatedStats(DeviceIndex /*device*/) override {}

 private:
  struct Block {
    std::shared_ptr<void> start;
    std::int64_t bytes;
    DeviceIndex device;
  };

  static void release(void* untyped) {
    const std::unique_ptr<Block> block(static_cast<Block*>(untyped));
    note(block->device, [&](Ledger& ledger) { ledger.bytes -= block->bytes; });
  }

  static void free_block(void* start) {
    const std::scoped_lock lock(books().mutex);
    books().device_blocks.erase(start);
    c10::free_cpu(start);
  }
};

class PinnedMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    make_context(current);  // As cudaHostAlloc does.
    void* start = c10::alloc_cpu(bytes + 1);
    const std::scoped_lock lock(books().mutex);
    books().pinned_blocks[start] = bytes + 1;
    return {start, start, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* start) {
    const std::scoped_lock lock(books().mutex);
    books().pinned_blocks.erase(start);
    c10::free_cpu(start);
  }
};

// Every operation is done when its call returns, so there is one stream and events do nothing.
struct Selection final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, current}; }
  void setDevice(Device device) const override {
    make_context(device.index());
    current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  // A guard goes back with this, which makes no context in LibTorch's CUDA either.
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }

  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool /*urgent*/) const override {
    return getStream(device);
  }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void** /*event*/, const Stream& /*stream*/, DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { count(&DeviceCounts::host_waits); }
  void synchronizeStream(const Stream& /*stream*/) const override {
    count(&DeviceCounts::host_waits);
  }
  void synchronizeDevice(DeviceIndex device) const override {
    make_context(device);
    count(&DeviceCounts::host_waits);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool hasPrimaryContext(DeviceIndex device) const override {
    return sim::ledger(device).has_context;
  }
  // The CPU's kernels do the drawing.
  const at::Generator& getDefaultGenerator(DeviceIndex /*device*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const only = new PinnedMemory;
    return only;
  }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    grow(storage, bytes);
  }
};

[[gnu::constructor]] void plug_in() {
  c10::register_privateuse1_backend("sim");
  c10::SetAllocator(kType, allocator());
  c10::impl::registerDeviceGuard(kType, new Selection);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace

void note(DeviceIndex device, const std::function<void(Ledger&)>& change) {
  TORCH_CHECK(device >= 0 && device < kDevices, "there is no simulated device ", int{device});
  const std::scoped_lock lock(books().mutex);
  change(books().ledgers.at(device));
}

void count(std::int64_t DeviceCounts::* field, std::int64_t amount) {
  TORCH_CHECK(running_capture() == nullptr ||
                  (field != &DeviceCounts::host_waits && field != &DeviceCounts::pageable_copies),
              "operation not permitted when stream is capturing");
  const std::scoped_lock lock(books().mutex);
  books().counts.*field += amount;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(books().mutex);
  auto after = books().pinned_blocks.upper_bound(address);
  if (after == books().pinned_blocks.begin()) return false;
  --after;
  return address < static_cast<const char*>(after->first) + after->second;
}

std::function<void()> save_all_memory() {
  std::vector<std::pair<std::shared_ptr<void>, std::string>> saved;
  const std::scoped_lock lock(books().mutex);
  for (const auto& [start, block] : books().device_blocks) {
    if (start == nullptr) continue;
    saved.emplace_back(block.first.lock(),
                       std::string(static_cast<const char*>(start), block.second));
  }
  return [saved = std::move(saved)] {
    for (const auto& [start, bytes] : saved) {
      bytes.copy(static_cast<char*>(start.get()), bytes.size());
    }
  };
}

void require_allocated(const at::Tensor& tensor) {
  if (tensor.is_cpu() || tensor.numel() == 0) return;
  const std::scoped_lock lock(books().mutex);
  const auto after = books().device_blocks.upper_bound(tensor.const_data_ptr());
  const auto end_of = [](auto block) {
    return static_cast<const char*>(block->first) + block->second.second;
  };
  TORCH_CHECK(
      after != books().device_blocks.begin() && tensor.const_data_ptr() < end_of(std::prev(after)),
      "a replay uses memory that has been freed");
}

c10::Allocator* allocator() {
  static auto* const only = new DeviceMemory;
  return only;
}

void grow(const c10::Storage& storage, std::size_t bytes) {
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr larger = allocator()->allocate(bytes);
  if (const std::size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
    std::memcpy(larger.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

}  // namespace sim

extern "C" [[gnu::visibility("default")]] void rig_device_counts(DeviceCounts* copy) {
  const std::scoped_lock lock(sim::books().mutex);
  *copy = sim::books().counts;
}

extern "C" [[gnu::visibility("default")]] void sim_ledger(int device, sim::Ledger* copy) {
  sim::note(static_cast<c10::DeviceIndex>(device),
            [&](const sim::Ledger& ledger) { *copy = ledger; });
}
