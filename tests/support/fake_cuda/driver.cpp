#include "tests/support/fake_cuda/driver.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <sstream>

namespace fake_cuda {
namespace {

struct Block {
  std::size_t bytes;
  int place;
};

struct Driver {
  std::recursive_mutex mutex;
  std::set<int> contexts;
  std::map<int, Stream> default_streams;
  std::deque<Stream> side_streams;
  std::map<const void*, Block> blocks;
  DeviceCounts counts;
  bool collectives_hang = false;
};

// Never destroyed, since LibTorch's own destructors call us.
Driver& driver() {
  static auto* const only = new Driver;
  return *only;
}

bool is_slow(const char* kind) {
  return variable("FAKE_CUDA_SLOW") == kind || variable("FAKE_CUDA_SLOW") == "all";
}

// Entries are N, GPU-N... or MIG-N-INSTANCE. This is as strict as CUDA may be: a space ends the
// list, and so does the first MIG instance.
std::vector<Gpu> read_visible_gpus() {
  if (const auto only = variable("FAKE_CUDA_CGROUP"); !only.empty()) return {{std::stoi(only)}};
  std::vector<Gpu> gpus;
  std::istringstream entries(variable("CUDA_VISIBLE_DEVICES", "0,1,2,3"));
  for (std::string entry; std::getline(entries, entry, ',');) {
    const bool is_mig = entry.starts_with("MIG-");
    const std::size_t digit = is_mig || entry.starts_with("GPU-") ? 4 : 0;
    if (entry.size() <= digit || entry[digit] < '0' || entry[digit] >= '0' + kGpus) break;
    gpus.push_back({entry[digit] - '0', is_mig ? entry.back() - '0' + 1 : 0});
    if (is_mig) break;
  }
  return gpus;
}

}  // namespace

const std::vector<Gpu>& visible_gpus() {
  static const auto* const gpus = new std::vector(read_visible_gpus());
  return *gpus;
}

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(driver().mutex); }

int& current_device() {
  thread_local int device = 0;
  return device;
}

bool has_context(int device) { return driver().contexts.contains(device); }

void touch(const char* call) {
  if (!driver().contexts.insert(current_device()).second) return;
  say("context on GPU " + std::to_string(visible_gpus().at(current_device()).number) + " by " +
      call);
}

void say(const std::string& text) {
  std::fprintf(stderr, "[cuda] rank %s %s\n", variable("RANK", "0").c_str(), text.c_str());
}

void trace(const std::string& text) {
  static const bool is_on = variable("FAKE_CUDA_TRACE") == "1";
  if (is_on) say(text);
}

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

DeviceCounts& counts() { return driver().counts; }
bool& collectives_hang() { return driver().collectives_hang; }

const void*& end_of_summed_doubles() {
  static const void* end = nullptr;
  return end;
}

Graph*& running_capture() {
  static Graph* graph = nullptr;
  return graph;
}

cudaError_t launch(const char* call, cudaStream_t stream) {
  static const std::chrono::microseconds duration(std::stoi(variable("FAKE_CUDA_KERNEL_US", "0")));
  const auto held = lock();
  touch(call);
  ++counts().launches;
  stream_of(stream).enqueue("kernel", [] {
    std::this_thread::sleep_for(duration);
    return true;
  });
  return cudaSuccess;
}

void Stream::enqueue(const std::string& what, Work work) {
  if (is_captured) {
    running_capture()->work.push_back(std::move(work));
    ++captured;
    return;
  }
  trace("stream " + std::to_string(number) + ": " + what);
  waiting.push_back(std::move(work));
  ++enqueued;
  if (!slow) drain();
}

bool Stream::run_until(std::size_t ticket) {
  for (; done < ticket; ++done) {
    if (!waiting.front()()) return false;
    waiting.pop_front();
  }
  return true;
}

Stream& stream_of(cudaStream_t handle) {
  if (handle != nullptr) return *reinterpret_cast<Stream*>(handle);
  const Stream fresh{.slow = is_slow("compute")};
  return driver().default_streams.emplace(current_device(), fresh).first->second;
}

cudaStream_t new_stream() {
  driver().side_streams.push_back(
      {.number = driver().side_streams.size() + 1, .slow = is_slow("copies")});
  return reinterpret_cast<cudaStream_t>(&driver().side_streams.back());
}

bool drain_all_streams() {
  bool is_done = true;
  for (auto& entry : driver().default_streams) is_done = entry.second.drain() && is_done;
  for (Stream& stream : driver().side_streams) is_done = stream.drain() && is_done;
  return is_done;
}

void* allocate(std::size_t bytes, int place) {
  constexpr std::size_t kAlignment = 512;
  const std::size_t rounded = (bytes / kAlignment + 1) * kAlignment;
  void* start = std::memset(std::aligned_alloc(kAlignment, rounded), 0, rounded);
  driver().blocks[start] = {rounded, place};
  return start;
}

void pin(void* start, std::size_t bytes) { driver().blocks[start] = {bytes, kPinned}; }
void unpin(void* start) { driver().blocks.erase(start); }

void release(void* start) {
  driver().blocks.erase(start);
  std::free(start);
}

int place_of(const void* address) {
  auto after = driver().blocks.upper_bound(address);
  if (after == driver().blocks.begin()) return kPageable;
  const auto& [start, block] = *--after;
  return address < static_cast<const char*>(start) + block.bytes ? block.place : kPageable;
}

}  // namespace fake_cuda
