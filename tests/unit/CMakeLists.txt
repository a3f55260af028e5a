add_executable(unit_tests
  backward_plan_test.cpp
  batch_sampler_test.cpp
  command_line_test.cpp
  compiled_manifest_test.cpp
  control_test.cpp
  cores_test.cpp
  environment_test.cpp
  epoch_order_test.cpp
  lines_test.cpp
  manifest_test.cpp
  membership_test.cpp
  mesh_plan_test.cpp
  messages_test.cpp
  metric_files_test.cpp
  node_plan_test.cpp
  prefetcher_test.cpp
  progress_test.cpp
  report_test.cpp
  save_plan_test.cpp
  schedulers_test.cpp
  shm_threads_test.cpp
  snapshot_test.cpp
  stragglers_test.cpp
  stream_pass_test.cpp
  summary_test.cpp
  supervisor_test.cpp
  token_file_test.cpp
  torchrun_flags_test.cpp
  units_test.cpp
  weight_formats_test.cpp)
# Its 10,000 schedules would take half a minute without optimization.
set_source_files_properties(membership_test.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(unit_tests PRIVATE ddplaunch_launcher_parts ddplaunch_plain GTest::gmock_main)
gtest_discover_tests(unit_tests DISCOVERY_MODE PRE_TEST PROPERTIES LABELS unit TIMEOUT 60)

add_executable(runtime_tests with_libtorch/host_allocator_test.cpp with_libtorch/joined_shards_test.cpp
  with_libtorch/objects_test.cpp with_libtorch/samplers_test.cpp)
target_link_libraries(runtime_tests PRIVATE ddplaunch_runtime GTest::gmock_main)
# CUDA's libraries take longer than the default 5 seconds to come from a cold disk.
gtest_discover_tests(runtime_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120
  PROPERTIES LABELS unit TIMEOUT 60)
