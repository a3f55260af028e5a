#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/support/device_counts.h"

// A stand-in for the CUDA runtime and NCCL, preloaded under LibTorch's real CUDA build. It copies
// memory and orders streams, but runs no kernel and exchanges nothing between ranks. It writes a
// line to stderr for each context and each step in a communicator's life.
//
// FAKE_CUDA_SLOW=copies, =compute or =all has the side streams, the default stream or all of them
// put work off until something waits for it. That is legal for a GPU, and turns a missing wait into
// wrong data. FAKE_CUDA_KERNEL_US is the time that each kernel then takes.
// FAKE_CUDA_TRACE=1 writes a line for each piece of work, with its stream, and for each host wait.
// FAKE_CUDA_PLAUSIBLE=1 lets a trainer read results, although no kernel has written them. A single
// float reads as 1, a sum of doubles as if all ranks had sent the same, and the rest as zeros.
// FAKE_CUDA_CGROUP=N hides all GPUs but that one, which CUDA_VISIBLE_DEVICES then knows as 0.
namespace fake_cuda {

inline constexpr int kGpus = 4;

struct Gpu {
  int number = 0;  // On the machine, whatever CUDA_VISIBLE_DEVICES says.
  int mig_instance = 0;
};

const std::vector<Gpu>& visible_gpus();

// Hold it for everything below.
std::unique_lock<std::recursive_mutex> lock();

int& current_device();
bool has_context(int device);
// Most of CUDA's calls make a context on the current device.
void touch(const char* call);
void say(const std::string& text);
void trace(const std::string& text);
std::string variable(const char* name, const char* otherwise = "");
DeviceCounts& counts();
// Set when another rank's GPU has hung, so that no later collective can end.
bool& collectives_hang();

struct Stream {
  // Work returns false if it hangs. So do the functions that run it.
  using Work = std::function<bool()>;

  void enqueue(const std::string& what, Work work);
  bool run_until(std::size_t ticket);
  bool drain() { return run_until(enqueued); }

  std::size_t number = 0;  // The default stream's is 0.
  bool slow = false;
  std::size_t enqueued = 0;
  std::size_t done = 0;
  std::deque<Work> waiting{};
  bool is_captured = false;
  std::size_t captured = 0;  // Pieces of work, and how many of them another stream has waited for.
  std::size_t joined = 0;
};

struct Graph {
  DeviceCounts counts_before;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Stream*> streams{};
  std::vector<Stream::Work> work{};
  std::int64_t collective_bytes = 0;
  bool is_invalid = false;
};

// Null unless a stream is being captured.
Graph*& running_capture();
// Where the latest all-reduce of doubles ends.
const void*& end_of_summed_doubles();
cudaError_t launch(const char* call, cudaStream_t stream);

Stream& stream_of(cudaStream_t handle);
cudaStream_t new_stream();
bool drain_all_streams();

inline constexpr int kPinned = -1;
inline constexpr int kPageable = -2;

// `place` is a device's index or kPinned.
void* allocate(std::size_t bytes, int place);
void pin(void* start, std::size_t bytes);
void unpin(void* start);
void release(void* start);
int place_of(const void* address);

}  // namespace fake_cuda
