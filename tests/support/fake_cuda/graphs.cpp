// Stream capture, with the rules whose breach ends a capture on a real GPU.

#include "tests/support/fake_cuda/driver.h"

using namespace fake_cuda;

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-*)
extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const auto held = lock();
  if (stream == nullptr || running_capture() != nullptr) return cudaErrorStreamCaptureUnsupported;
  running_capture() = new Graph{.counts_before = counts()};
  stream_of(stream).is_captured = true;
  running_capture()->streams.push_back(&stream_of(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* handle) {
  const auto held = lock();
  Graph* graph = std::exchange(running_capture(), nullptr);
  *handle = reinterpret_cast<cudaGraph_t>(graph);
  graph->collective_bytes = counts().collective_bytes - graph->counts_before.collective_bytes;
  counts() = graph->counts_before;
  bool all_have_joined = true;
  for (Stream* stream : graph->streams) {
    stream->is_captured = false;
    const bool is_first = stream == graph->streams[0];
    all_have_joined = all_have_joined && (is_first || stream->joined == stream->captured);
  }
  if (graph->is_invalid) return cudaErrorStreamCaptureInvalidated;
  return all_have_joined ? cudaSuccess : cudaErrorStreamCaptureUnjoined;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto held = lock();
  touch(__func__);
  *status =
      stream_of(stream).is_captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  const auto held = lock();
  if (id != nullptr) *id = reinterpret_cast<std::uintptr_t>(running_capture());
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* copy, cudaGraph_t graph,
                                          unsigned long long) {
  *copy = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  say("a graph is destroyed");
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t stream) {
  const auto held = lock();
  const Graph& graph = *reinterpret_cast<Graph*>(handle);
  ++counts().launches;
  counts().collective_bytes += graph.collective_bytes;
  for (const Stream::Work& work : graph.work) stream_of(stream).enqueue("part of a graph", work);
  return cudaSuccess;
}
}
// NOLINTEND(readability-*)
#pragma GCC visibility pop
