// The part of the CUDA runtime that LibTorch calls on our paths.

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <thread>

#include "tests/support/fake_cuda/driver.h"

using namespace fake_cuda;

namespace {

struct Event {
  Stream* stream = nullptr;
  std::size_t ticket = 0;
  bool is_captured = false;

  bool complete() const { return stream == nullptr || stream->run_until(ticket); }
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// The body of a call that needs a context.
template <class Body>
cudaError_t in_context(const char* call, Body body) {
  const auto held = lock();
  touch(call);
  body();
  return cudaSuccess;
}

cudaError_t end_capture_with_error() {
  running_capture()->is_invalid = true;
  return cudaErrorStreamCaptureUnsupported;
}

// The body of a call that blocks the host. `finish` returns false if the device hangs.
template <class Finish>
cudaError_t host_wait(const char* call, Finish finish) {
  auto held = lock();
  touch(call);
  if (running_capture() != nullptr && running_capture()->thread == std::this_thread::get_id()) {
    return end_capture_with_error();
  }
  trace(std::string("the host waits in ") + call);
  ++counts().host_waits;
  if (finish()) return cudaSuccess;
  held.unlock();
  while (true) pause();
}

// What <<<...>>> has said of the next kernel.
thread_local cudaStream_t next_kernels_stream = nullptr;

cudaError_t answer(int* result, int value) {
  *result = value;
  return cudaSuccess;
}

int overlapped_uploads = 0;

}  // namespace

#pragma GCC visibility push(default)
// NVIDIA chose the names.
// NOLINTBEGIN(readability-*, bugprone-reserved-identifier)
extern "C" {

// How many copies have gone from pinned memory to a device on a side stream.
int fake_cuda_overlapped_uploads() { return overlapped_uploads; }

void rig_device_counts(DeviceCounts* copy) {
  const auto held = lock();
  *copy = counts();
}

// Every rank calls this at one point of the job, and one of them with true.
void fake_cuda_hang(bool is_this_gpu) {
  const auto held = lock();
  collectives_hang() = true;
  if (is_this_gpu) stream_of(nullptr).enqueue("endless kernel", [] { return false; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device()); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return answer(value, attribute == cudaDevAttrMultiProcessorCount ? 4 : 1 << 18);
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = 90;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 1);
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= std::ssize(visible_gpus())) return cudaErrorInvalidDevice;
  current_device() = device;
  return in_context(__func__, [] {});
}

int cuCtxGetCurrent(void** context) {
  const auto held = lock();
  touch(__func__);  // LibTorch asks only to make one.
  *context = &current_device();
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned*, int* active) {
  const auto held = lock();
  return answer(active, has_context(device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const Gpu& gpu = visible_gpus().at(device);
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Stand-in");
  properties->uuid.bytes[0] = static_cast<char>(gpu.number);
  properties->uuid.bytes[1] = static_cast<char>(gpu.mig_instance);
  properties->pciBusID = gpu.number;
  properties->major = 9;
  properties->totalGlobalMem = std::size_t{16} << 30U;
  properties->sharedMemPerBlock = 48 << 10;
  properties->regsPerMultiprocessor = 1 << 16;
  properties->warpSize = 32;
  properties->multiProcessorCount = 4;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  for (int& size : properties->maxGridSize) size = 65535;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  return in_context(__func__, [&] { *start = allocate(bytes, current_device()); });
}
cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  return in_context(__func__, [&] { *start = allocate(bytes, kPinned); });
}
cudaError_t cudaFree(void* start) {
  host_wait(__func__, drain_all_streams);
  return in_context(__func__, [&] { release(start); });
}
cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  return in_context(__func__, [&] { pin(start, bytes); });
}
cudaError_t cudaHostUnregister(void* start) {
  return in_context(__func__, [&] { unpin(start); });
}
cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return in_context(__func__, [&] {
    *attributes = {};
    attributes->device = place_of(address);
    if (attributes->device == kPinned) attributes->type = cudaMemoryTypeHost;
    if (attributes->device >= 0) attributes->type = cudaMemoryTypeDevice;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return in_context(__func__, [&] {
    if (stream != nullptr && place_of(from) == kPinned) ++overlapped_uploads;
    const bool is_made_up = place_of(to) < 0 && variable("FAKE_CUDA_PLAUSIBLE") == "1" &&
                            static_cast<const char*>(from) + bytes != end_of_summed_doubles();
    if (stream_of(stream).is_captured && (place_of(from) < 0 || place_of(to) < 0)) {
      end_capture_with_error();
    }
    const bool is_pageable = place_of(from) == kPageable || place_of(to) == kPageable;
    stream_of(stream).enqueue("copy of " + std::to_string(bytes) + " bytes", [=] {
      is_made_up ? std::memset(to, 0, bytes) : std::memmove(to, from, bytes);
      if (is_made_up && bytes == sizeof(float)) *static_cast<float*>(to) = 1;
      return true;
    });
    if (!is_pageable) return;
    ++counts().pageable_copies;
    stream_of(stream).drain();
  });
}
cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  return in_context(__func__, [&] {
    stream_of(stream).enqueue("memset", [=] {
      std::memset(start, value, bytes);
      return true;
    });
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return in_context(__func__, [&] {
    *least = 0;
    *greatest = -1;
  });
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return in_context(__func__, [&] { *stream = new_stream(); });
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return host_wait(__func__, [&] { return stream_of(stream).drain(); });
}
cudaError_t cudaDeviceSynchronize() { return host_wait(__func__, drain_all_streams); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return in_context(__func__, [&] { *event = reinterpret_cast<cudaEvent_t>(new Event); });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return in_context(__func__, [&] { delete &event_of(event); });
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context(__func__, [&] {
    Stream& own = stream_of(stream);
    event_of(event) = {&own, own.is_captured ? own.captured : own.enqueued, own.is_captured};
  });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto held = lock();
  const Event as_recorded = event_of(event);
  Stream& own = stream_of(stream);
  if (as_recorded.is_captured && running_capture() != nullptr) {
    if (stream == nullptr) return end_capture_with_error();
    if (!std::exchange(own.is_captured, true)) running_capture()->streams.push_back(&own);
    as_recorded.stream->joined = std::max(as_recorded.stream->joined, as_recorded.ticket);
    return cudaSuccess;
  }
  if (own.is_captured && as_recorded.stream != nullptr) return end_capture_with_error();
  return in_context(__func__, [&] {
    if (as_recorded.stream == nullptr) return;
    stream_of(stream).enqueue("waits for stream " + std::to_string(as_recorded.stream->number),
                              [as_recorded] { return as_recorded.complete(); });
  });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return host_wait(__func__, [&] { return event_of(event).complete(); });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto held = lock();
  touch(__func__);
  const auto [stream, ticket, is_captured] = event_of(event);
  if (is_captured) return cudaErrorCapturedEvent;
  return stream == nullptr || stream->done >= ticket ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(__func__, config->stream);
}
int __cudaLaunchKernel() { return launch(__func__, next_kernels_stream); }
int __cudaGetKernel() { return 0; }
int __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  next_kernels_stream = stream;
  return 0;
}
int __cudaPopCallConfiguration() { return 0; }
}
// NOLINTEND(readability-*, bugprone-reserved-identifier)
#pragma GCC visibility pop
