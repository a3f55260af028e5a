// NCCL's calls, with no exchange. FAKE_NCCL_FAULT="RANK init" or "RANK async" has that rank's
// start-up fail, or its first collective end in an error that only polling finds.

#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <span>

#include "tests/support/fake_cuda/driver.h"

using namespace fake_cuda;

struct ncclComm {  // NOLINT(readability-identifier-naming): NVIDIA chose the name.
  int device;
  int rank;
  std::size_t ranks;
  std::atomic<bool> used = false;
};

namespace {

bool has_fault(int rank, const char* fault) {
  const char* order = std::getenv("FAKE_NCCL_FAULT");
  return order != nullptr && order == std::to_string(rank) + " " + fault;
}

ncclResult_t announce(const char* step, ncclComm_t communicator) {
  if (communicator == nullptr) return ncclSuccess;  // LibTorch aborts one twice.
  say(std::string("nccl ") + step + " on GPU " +
      std::to_string(visible_gpus().at(communicator->device).number));
  return ncclSuccess;
}

std::size_t size_of(ncclDataType_t type) {
  if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4;
  return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
}

// `bytes` is the size of the whole tensor.
ncclResult_t collective(const std::string& name, const void* buffer, std::size_t bytes,
                        ncclComm_t communicator, cudaStream_t stream) {
  const auto held = lock();
  touch("a collective");
  counts().collective_bytes += static_cast<std::int64_t>(name == "all-reduce" ? 2 * bytes : bytes);
  stream_of(stream).enqueue(name + " of " + std::to_string(bytes) + " bytes",
                            [hangs = collectives_hang()] { return !hangs; });
  if (!communicator->used.exchange(true)) announce("first collective", communicator);
  const bool in_place = buffer == nullptr || place_of(buffer) == communicator->device;
  return in_place && current_device() == communicator->device ? ncclSuccess : ncclInvalidArgument;
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-*)
extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId, int rank,
                                    ncclConfig_t*) {
  const auto held = lock();
  touch(__func__);
  if (has_fault(rank, "init")) return ncclSystemError;
  *communicator = new ncclComm{current_device(), rank, static_cast<std::size_t>(ranks)};
  say("nccl may use " + variable("NCCL_ALGO", "every algorithm"));
  return announce("init", *communicator);
}

// The ranks exchange nothing, so the new communicator's size is taken to be 2.
ncclResult_t ncclCommSplit(ncclComm_t parent, int, int key, ncclComm_t* communicator,
                           ncclConfig_t*) {
  const auto held = lock();
  touch(__func__);
  if (parent->device != current_device()) return ncclInvalidArgument;
  *communicator = new ncclComm{parent->device, key, 2};
  return announce("split", *communicator);
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* count) {
  *count = static_cast<int>(communicator->ranks);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* error) {
  const bool broken = communicator->used && has_fault(communicator->rank, "async");
  *error = broken ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  return announce("finalize", communicator);
}
ncclResult_t ncclCommDestroy(ncclComm_t communicator) { return announce("destroy", communicator); }
ncclResult_t ncclCommAbort(ncclComm_t communicator) { return announce("abort", communicator); }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void*, void* result, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t communicator, cudaStream_t stream) {
  if (type == ncclFloat64 && variable("FAKE_CUDA_PLAUSIBLE") == "1") {
    const auto held = lock();
    const std::span values(static_cast<double*>(result), count);
    for (double& value : values) value *= static_cast<double>(communicator->ranks);
    end_of_summed_doubles() = values.data() + count;
  }
  return collective("all-reduce", result, count * size_of(type), communicator, stream);
}
ncclResult_t ncclReduceScatter(const void*, void* result, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t communicator, cudaStream_t stream) {
  return collective("reduce-scatter", result, communicator->ranks * count * size_of(type),
                    communicator, stream);
}
ncclResult_t ncclAllGather(const void*, void* result, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  return collective("all-gather", result, communicator->ranks * count * size_of(type), communicator,
                    stream);
}
ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int,
                      ncclComm_t communicator, cudaStream_t stream) {
  return collective("send", buffer, count * size_of(type), communicator, stream);
}
ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int, ncclComm_t communicator,
                      cudaStream_t stream) {
  return collective("receive", buffer, count * size_of(type), communicator, stream);
}
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int,
                       ncclComm_t communicator, cudaStream_t stream) {
  return collective("broadcast", buffer, count * size_of(type), communicator, stream);
}
}
// NOLINTEND(readability-*)
#pragma GCC visibility pop
