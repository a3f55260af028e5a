configure_file(include/ddplaunch/version.h.in include/ddplaunch/version.h @ONLY)
set(public_dirs ${CMAKE_CURRENT_SOURCE_DIR}/include ${CMAKE_CURRENT_BINARY_DIR}/include)

# These read none of LibTorch's large headers, so they do without the precompiled one.
add_library(ddplaunch_plain STATIC
  checkpoint/keeper.cpp
  checkpoint/requests.cpp
  comm/lockstep.cpp
  comm/shm_exchange.cpp
  comm/shm_pieces.cpp
  comm/shm_segment.cpp
  data/prefetcher.cpp
  data/sample_order.cpp
  formats/pickle.cpp
  formats/pickled_tensors.cpp
  formats/safetensors.cpp
  metrics/metric_files.cpp
  metrics/pace.cpp
  metrics/report.cpp
  metrics/stragglers.cpp
  metrics/tensorboard.cpp
  runtime/trainer_library.cpp
  weights/key_match.cpp)
set_target_properties(ddplaunch_plain PROPERTIES UNITY_BUILD ON)
target_include_directories(ddplaunch_plain PUBLIC ${public_dirs})
target_include_directories(ddplaunch_plain SYSTEM PUBLIC ${TORCH_INCLUDE_DIRS})
target_link_libraries(ddplaunch_plain PUBLIC ddplaunch_proto PRIVATE Boost::json c10 ${CMAKE_DL_LIBS})

if(DDPLAUNCH_WITH_CUDA)
  set(cuda_sources comm/nccl.cpp device/cuda_facts.cpp device/empty_attention.cpp)
else()
  set(cuda_sources comm/nccl_absent.cpp device/cuda_facts_absent.cpp)
endif()

add_library(ddplaunch_runtime OBJECT
  ${cuda_sources}
  check/collective_checks.cpp
  check/self_check.cpp
  check/training_check.cpp
  checkpoint/best_model.cpp
  checkpoint/checkpointer.cpp
  checkpoint/finder.cpp
  checkpoint/loader_state.cpp
  checkpoint/optimizer_fields.cpp
  checkpoint/optimizer_state.cpp
  checkpoint/plain_states.cpp
  checkpoint/random_state.cpp
  checkpoint/restoration.cpp
  checkpoint/share.cpp
  checkpoint/snapshot.cpp
  checkpoint/step_boundary.cpp
  checkpoint/tracked.cpp
  checkpoint/writer.cpp
  comm/claim.cpp
  comm/collectives.cpp
  comm/device_progress.cpp
  comm/doubling.cpp
  comm/fresh_prefix.cpp
  comm/gloo.cpp
  comm/group.cpp
  comm/pieces.cpp
  comm/rendezvous.cpp
  comm/shm_backend.cpp
  comm/store_exchange.cpp
  data/scatter.cpp
  data/sliced_stream.cpp
  data/tensor_source.cpp
  data/upload.cpp
  device/audit.cpp
  device/device.cpp
  device/waits.cpp
  formats/pieces.cpp
  formats/safetensors_file.cpp
  formats/stored_tensor.cpp
  formats/torch_file.cpp
  graph/graph.cpp
  graph/model.cpp
  graph/turns.cpp
  metrics/metrics.cpp
  metrics/profile.cpp
  metrics/time_sheet.cpp
  optim/adam.cpp
  optim/fusion.cpp
  optim/piece_step.cpp
  optim/sgd.cpp
  parallel/backward_pass.cpp
  parallel/batch_norm.cpp
  parallel/bucket_queue.cpp
  parallel/bucket_reducer.cpp
  parallel/buffer_sync.cpp
  parallel/clip.cpp
  parallel/data_parallel.cpp
  parallel/direct_reducer.cpp
  parallel/health.cpp
  parallel/parameter.cpp
  parallel/random_streams.cpp
  parallel/replica.cpp
  parallel/sparse_gradient.cpp
  parallel/unreduced.cpp
  runtime/checkpoints.cpp
  runtime/closing.cpp
  runtime/context.cpp
  runtime/determinism.cpp
  runtime/host_allocator.cpp
  runtime/launcher_link.cpp
  runtime/precision.cpp
  runtime/sharded_module.cpp
  runtime/stacks.cpp
  runtime/sync_batch_norm.cpp
  runtime/tuning.cpp
  sharding/block.cpp
  sharding/block_forward.cpp
  sharding/block_traffic.cpp
  sharding/division.cpp
  sharding/mark.cpp
  weights/export_weights.cpp
  weights/load_weights.cpp
  weights/weight_files.cpp
  worker.cpp)
target_include_directories(ddplaunch_runtime PUBLIC ${public_dirs} PRIVATE comm/gloo_headers)
target_link_libraries(ddplaunch_runtime PUBLIC ddplaunch_plain torch PRIVATE Boost::json)
if(DDPLAUNCH_WITH_CUDA)
  target_include_directories(ddplaunch_runtime SYSTEM PRIVATE ${NCCL_HEADER_DIR})
endif()
# Even precompiled, LibTorch's headers cost each compilation 5 seconds, so files go in batches.
set_target_properties(ddplaunch_runtime PROPERTIES UNITY_BUILD ON)
ddplaunch_batch_size(ddplaunch_runtime 15)
target_precompile_headers(ddplaunch_runtime PRIVATE
  <ATen/ATen.h>
  <torch/csrc/autograd/function.h>
  <torch/csrc/distributed/c10d/ProcessGroup.hpp>
  <fmt/ranges.h>)

add_library(ddplaunch SHARED)
add_library(ddplaunch::ddplaunch ALIAS ddplaunch)
file(GLOB_RECURSE public_headers CONFIGURE_DEPENDS include/*.h)
target_sources(ddplaunch PUBLIC FILE_SET HEADERS BASE_DIRS ${public_dirs}
  FILES ${public_headers} ${CMAKE_CURRENT_BINARY_DIR}/include/ddplaunch/version.h)
target_compile_features(ddplaunch PUBLIC cxx_std_20)
target_link_libraries(ddplaunch PUBLIC torch PRIVATE ddplaunch_runtime)
target_link_options(ddplaunch PRIVATE LINKER:-z,defs LINKER:--exclude-libs,ALL)
ddplaunch_install_target(ddplaunch FILE_SET HEADERS)

# What an executable links, be it the worker or a trainer.
add_library(ddplaunch_program INTERFACE)
add_library(ddplaunch::program ALIAS ddplaunch_program)
set_target_properties(ddplaunch_program PROPERTIES EXPORT_NAME program)
# The loader takes each symbol from the first library that has it. Boost's notes where exceptions
# are thrown, so it comes before libstdc++. That comes before LibTorch, since PyTorch's wheel exports
# a std::filesystem::remove_all that crashes.
get_target_property(throw_sites Boost::stacktrace_from_exception LOCATION)
target_link_libraries(ddplaunch_program INTERFACE
  -Wl,--push-state,--no-as-needed ${throw_sites} -Wl,-lstdc++,--pop-state ddplaunch)
# conda's linker does not follow an RPATH to the libraries that ours needs, and the system's finds
# an older libstdc++ than the loader will.
target_link_options(ddplaunch_program INTERFACE LINKER:--allow-shlib-undefined)
install(TARGETS ddplaunch_program EXPORT ddplaunch-targets)

add_executable(ddplaunch_worker main.cpp)
set_target_properties(ddplaunch_worker PROPERTIES OUTPUT_NAME ddplaunch-worker EXPORT_NAME worker)
target_include_directories(ddplaunch_worker PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ddplaunch_worker PRIVATE ddplaunch_program)
ddplaunch_install_target(ddplaunch_worker)
