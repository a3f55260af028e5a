configure_file(include/ddplaunch/version.h.in include/ddplaunch/version.h @ONLY)
set(public_dirs ${CMAKE_CURRENT_SOURCE_DIR}/include ${CMAKE_CURRENT_BINARY_DIR}/include)

# These read none of LibTorch's large headers, so they do without the precompiled one.
add_library(ddplaunch_plain STATIC
  checkpoint/directory_lock.cpp
  comm/collective_checker.cpp
  comm/mesh_plan.cpp
  comm/shm/collectives.cpp
  comm/shm/exchange.cpp
  compiled/expression.cpp
  compiled/manifest.cpp
  data/batch_sampler.cpp
  data/current_slices.cpp
  data/epoch_order.cpp
  data/partition_reader.cpp
  data/permutation.cpp
  data/prefetcher.cpp
  data/stream_pass.cpp
  data/stream_plan.cpp
  data/token_batches.cpp
  formats/non_finite.cpp
  formats/npy.cpp
  formats/pickle.cpp
  formats/pickled_tensors.cpp
  formats/safetensors.cpp
  formats/token_file.cpp
  formats/zip_directory.cpp
  metrics/metric_files.cpp
  metrics/report.cpp
  metrics/stragglers.cpp
  metrics/throughput.cpp
  parallel/backward_plan.cpp
  runtime/trainer_library.cpp
  snapshot/node_memory.cpp
  snapshot/parts.cpp
  snapshot/transfer.cpp
  status/requests.cpp
  weights/key_match.cpp)
set_target_properties(ddplaunch_plain PROPERTIES UNITY_BUILD ON)
target_include_directories(ddplaunch_plain PUBLIC ${public_dirs})
target_include_directories(ddplaunch_plain SYSTEM PUBLIC ${TORCH_INCLUDE_DIRS})
target_link_libraries(ddplaunch_plain PUBLIC ddplaunch_proto PRIVATE Boost::json c10 ${CMAKE_DL_LIBS})

if(DDPLAUNCH_WITH_CUDA)
  set(cuda_sources comm/nccl.cpp compat/empty_attention.cpp device/cuda_facts.cpp
    device/cuda_graph.cpp)
else()
  set(cuda_sources comm/nccl_absent.cpp device/cuda_facts_absent.cpp device/cuda_graph_absent.cpp)
endif()

add_library(ddplaunch_runtime OBJECT
  ${cuda_sources}
  autograd/collectives.cpp
  autograd/forward_record.cpp
  autograd/gradient_hooks.cpp
  autograd/graph.cpp
  autograd/recomputation.cpp
  capture/recording.cpp
  capture/replay_check.cpp
  capture/trace.cpp
  check/collective_checks.cpp
  check/self_check.cpp
  check/training_check.cpp
  checkpoint/checkpointer.cpp
  checkpoint/frozen_base.cpp
  checkpoint/host_copy.cpp
  checkpoint/load_plan.cpp
  checkpoint/loader_state.cpp
  checkpoint/optimizer_kinds.cpp
  checkpoint/optimizer_state.cpp
  checkpoint/state.cpp
  checkpoint/rank_files.cpp
  checkpoint/snapshots.cpp
  checkpoint/store.cpp
  checkpoint/tracked.cpp
  checkpoint/writer.cpp
  comm/backend.cpp
  comm/collectives.cpp
  comm/exchanges.cpp
  comm/gloo.cpp
  comm/process_group.cpp
  comm/rendezvous.cpp
  comm/shm/backend.cpp
  comm/two_level_backend.cpp
  comm/world.cpp
  compat/operator_modes.cpp
  compiled/graph.cpp
  compiled/library.cpp
  compiled/model.cpp
  compiled/model_file.cpp
  data/batch_source.cpp
  data/indexed_source.cpp
  data/loader.cpp
  data/samplers.cpp
  data/sources.cpp
  data/stream_batch.cpp
  data/stream_source.cpp
  data/token_dataset.cpp
  data/upload.cpp
  device/device.cpp
  device/graph.cpp
  device/transfers.cpp
  formats/frozen.cpp
  formats/partition.cpp
  formats/safetensors_file.cpp
  formats/shards.cpp
  formats/stored_tensor.cpp
  formats/torch_file.cpp
  fsdp/block.cpp
  fsdp/cross_replica_reducer.cpp
  fsdp/scheduler.cpp
  metrics/metrics.cpp
  metrics/phase_timer.cpp
  metrics/profile.cpp
  model/digest.cpp
  model/layout.cpp
  model/model.cpp
  model/parameter_registry.cpp
  model/shard_guard.cpp
  model/unreduced_gradients.cpp
  optim/adam.cpp
  optim/averaged_weights.cpp
  optim/elementwise.cpp
  optim/sgd.cpp
  optim/step.cpp
  optim/warmup_lr.cpp
  optim/zero.cpp
  parallel/backward.cpp
  parallel/buffer_sync.cpp
  parallel/clip.cpp
  parallel/corrections.cpp
  parallel/data_parallel.cpp
  parallel/finite_check.cpp
  parallel/handshake.cpp
  parallel/health.cpp
  parallel/loss_scale.cpp
  parallel/parameter.cpp
  parallel/random_streams.cpp
  parallel/reducer.cpp
  parallel/replica.cpp
  parallel/static_graph.cpp
  parallel/step_skipper.cpp
  runtime/checkpoints.cpp
  runtime/closing.cpp
  runtime/compiled_module.cpp
  runtime/context.cpp
  runtime/group.cpp
  runtime/parallel_layers.cpp
  runtime/precision.cpp
  runtime/sharded_module.cpp
  runtime/standby.cpp
  runtime/step_controller.cpp
  runtime/step_graph.cpp
  runtime/sync_batch_norm.cpp
  runtime/tuning.cpp
  snapshot/peers.cpp
  status/launcher_link.cpp
  status/stacks.cpp
  tensor_parallel/input_check.cpp
  tensor_parallel/operators.cpp
  weights/export_weights.cpp
  weights/float8.cpp
  weights/load_weights.cpp
  weights/weight_files.cpp
  worker.cpp)
target_include_directories(ddplaunch_runtime PUBLIC ${public_dirs} PRIVATE compat/gloo_headers)
target_link_libraries(ddplaunch_runtime PUBLIC ddplaunch_plain torch Boost::json)
if(DDPLAUNCH_WITH_CUDA)
  target_include_directories(ddplaunch_runtime SYSTEM PRIVATE ${NCCL_HEADER_DIR})
endif()
# Even precompiled, LibTorch's headers cost each compilation 5 seconds, so files go in batches.
set_target_properties(ddplaunch_runtime PROPERTIES UNITY_BUILD ON)
ddplaunch_batch_size(ddplaunch_runtime 18)
target_precompile_headers(ddplaunch_runtime PRIVATE
  <ATen/ATen.h>
  <torch/csrc/autograd/function.h>
  <torch/csrc/distributed/c10d/ProcessGroup.hpp>
  <boost/json/value_from.hpp>
  <boost/json/value_to.hpp>
  <fmt/ranges.h>)

include(installed_targets.cmake)
if(NOT DDPLAUNCH_BUILD_WHEEL)
  add_subdirectory(readers)
endif()
