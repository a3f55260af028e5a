add_library(test_support STATIC job.cpp private_network.cpp)
target_compile_definitions(test_support PUBLIC DDPLAUNCH_PEER_PYTHON="${DDPLAUNCH_PEER_PYTHON}"
  DDPLAUNCH_BUILD_DIR="${PROJECT_BINARY_DIR}" DDPLAUNCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC ddplaunch_common GTest::gmock)

add_library(disk_faults MODULE disk_faults.cpp)

# The rig: pretend GPUs, and the launcher as a CUDA build has it.
set(rig_dir ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/rig)
configure_file(rig_worker.sh ${rig_dir}/ddplaunch-worker COPYONLY)

add_executable(rig_launcher ${PROJECT_SOURCE_DIR}/launcher/main.cpp)
target_compile_definitions(rig_launcher PRIVATE DDPLAUNCH_WORKER_HAS_CUDA=true)
target_link_libraries(rig_launcher PRIVATE ddplaunch_launcher_parts)
set_target_properties(rig_launcher PROPERTIES OUTPUT_NAME ddplaunch RUNTIME_OUTPUT_DIRECTORY ${rig_dir})

add_library(fake_nvml SHARED fake_nvml.cpp)
set_target_properties(fake_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${rig_dir})

add_library(sim_devices MODULE sim/compiled.cpp sim/devices.cpp sim/graphs.cpp sim/operators.cpp
  sim/tensors.cpp)
target_link_libraries(sim_devices PRIVATE torch)
set_target_properties(sim_devices PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${rig_dir})

if(DDPLAUNCH_WITH_CUDA)
  # It has the driver's name, since LibTorch looks there for the call that tells of contexts.
  add_library(fake_cuda SHARED
    fake_cuda/cublas.cpp fake_cuda/driver.cpp fake_cuda/graphs.cpp fake_cuda/nccl.cpp fake_cuda/runtime.cpp)
  target_include_directories(fake_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_HEADER_DIR})
  set_target_properties(fake_cuda PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${rig_dir})
endif()

# Not ddplaunch_add_trainer, which would refuse to link them.
foreach(fault no_entry_point unresolved_symbol other_libtorch other_ddplaunch)
  add_library(${fault} MODULE broken_trainer.cpp)
  set_target_properties(${fault} PROPERTIES PREFIX "")
  target_compile_definitions(${fault} PRIVATE FAULT_${fault})
  target_link_libraries(${fault} PRIVATE ddplaunch::ddplaunch)
endforeach()
