find_package(GTest CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
include(GoogleTest)
set(DDPLAUNCH_PEER_PYTHON python3 CACHE STRING "A Python whose PyTorch is our LibTorch's version")
set(DDPLAUNCH_VIEWERS_PYTHON python3 CACHE STRING "A Python with TensorBoard and pyte")

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
include_directories(${PROJECT_SOURCE_DIR})

ddplaunch_add_trainer(workloads bench/models.cpp bench/recovery.cpp bench/saves.cpp
  bench/steps.cpp bench/workloads.cpp)
set_target_properties(workloads PROPERTIES UNITY_BUILD ON)
target_link_libraries(workloads PRIVATE CLI11::CLI11 fmt::fmt)
if(DDPLAUNCH_WITH_ARROW AND DDPLAUNCH_WITH_WEBDATASET)
  ddplaunch_add_trainer(data_files bench/data_files.cpp)
  target_link_libraries(data_files PRIVATE ddplaunch::arrow ddplaunch::webdataset CLI11::CLI11 fmt::fmt)
endif()

# The benchmark above is timed. What follows is not, and optimizing would double its build.
add_compile_options(-O0)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# scripts/fuzz builds this with Clang. Here it is only compiled, and so linted.
add_library(readers_fuzzer OBJECT fuzz/readers_fuzzer.cpp)
target_link_libraries(readers_fuzzer PRIVATE ddplaunch_plain)

add_subdirectory(support)
add_subdirectory(tree)
add_subdirectory(unit)
add_subdirectory(integration)
add_subdirectory(kit)

add_test(NAME Benchmark.arithmetic
  COMMAND ${DDPLAUNCH_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/bench/bench_test.py)
set_tests_properties(Benchmark.arithmetic PROPERTIES LABELS unit TIMEOUT 120)

# What scripts/test builds for --quick and for --libtorch.
add_custom_target(quick_tests DEPENDS programs unit_tests runtime_tests on_every_rank)
add_custom_target(libtorch_tests DEPENDS programs on_every_rank scenarios job_tests rig_launcher
  fake_nvml sim_devices)
if(DDPLAUNCH_WITH_CUDA)
  add_dependencies(libtorch_tests fake_cuda workloads)
endif()
