# Tests that start jobs and judge them from outside.
ddplaunch_add_trainer(scenarios
  scenarios/blocks.cpp
  scenarios/device_time.cpp
  scenarios/devices.cpp
  scenarios/endings.cpp
  scenarios/main.cpp
  scenarios/meshes.cpp
  scenarios/mistakes.cpp
  scenarios/probes.cpp
  scenarios/questionable.cpp
  scenarios/resumable.cpp
  scenarios/stored.cpp
  scenarios/watched.cpp)

ddplaunch_add_trainer(trainer_0_3 ../released/trainer_0_3.cpp)

add_executable(job_tests
  admission_test.cpp
  bad_input_test.cpp
  blame_test.cpp
  blocks_test.cpp
  check_test.cpp
  daemon_test.cpp
  device_counts_test.cpp
  divergence_test.cpp
  drop_in_test.cpp
  durability_test.cpp
  examples_test.cpp
  failover_test.cpp
  hosts_test.cpp
  launcher_test.cpp
  meshes_test.cpp
  newcomer_test.cpp
  nodes_test.cpp
  numa_test.cpp
  other_launchers_test.cpp
  output_test.cpp
  placement_test.cpp
  preemption_test.cpp
  questionable_test.cpp
  released_test.cpp
  resume_test.cpp
  shared_disk_test.cpp
  shared_memory_test.cpp
  signals_test.cpp
  slurm_test.cpp
  snapshots_test.cpp
  stand_in_test.cpp
  subgroups_test.cpp
  worker_test.cpp)
target_link_libraries(job_tests
  PRIVATE test_support ddplaunch_launcher_parts Boost::json GTest::gmock_main ZLIB::ZLIB)

function(discover_job_tests label filter)
  gtest_discover_tests(job_tests TEST_FILTER ${filter} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES LABELS ${label} TIMEOUT 600)
endfunction()
set(cluster_tests Failover*:Hosts.*:OpenMpi.*:Slurm.*:Torchrun.*)
set(libtorch_tests Resume.*FormatStillOpens:Resume.SoItDoesOverGloo)
discover_job_tests(integration "-Simulated*:StandIn.*:${cluster_tests}:${libtorch_tests}")
discover_job_tests(libtorch ${libtorch_tests})
discover_job_tests(cluster ${cluster_tests})
discover_job_tests(placement "Simulated*")
if(DDPLAUNCH_WITH_CUDA)
  discover_job_tests(stand_in "StandIn.*")
endif()

function(add_integration_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS integration TIMEOUT 600)
endfunction()

# Tests that run inside a job.
ddplaunch_add_trainer(on_every_rank
  on_every_rank/across_nodes_test.cpp
  on_every_rank/batches_test.cpp
  on_every_rank/captured_test.cpp
  on_every_rank/checkpoints_test.cpp
  on_every_rank/collectives_test.cpp
  on_every_rank/compiled_files_test.cpp
  on_every_rank/compiled_test.cpp
  on_every_rank/context_test.cpp
  on_every_rank/frozen_traffic_test.cpp
  on_every_rank/gradients_test.cpp
  on_every_rank/graphs_test.cpp
  on_every_rank/groups_test.cpp
  on_every_rank/loader_test.cpp
  on_every_rank/losses_test.cpp
  on_every_rank/main.cpp
  on_every_rank/models_test.cpp
  on_every_rank/modes_test.cpp
  on_every_rank/non_finite_test.cpp
  on_every_rank/on_device_test.cpp
  on_every_rank/optimizers_test.cpp
  on_every_rank/placement_test.cpp
  on_every_rank/precision_test.cpp
  on_every_rank/random_loops_test.cpp
  on_every_rank/recompute_test.cpp
  on_every_rank/sampling_test.cpp
  on_every_rank/scatter_test.cpp
  on_every_rank/sequences_test.cpp
  on_every_rank/sharded_test.cpp
  on_every_rank/state_test.cpp
  on_every_rank/stored_shards_test.cpp
  on_every_rank/streams_test.cpp
  on_every_rank/sync_batch_norm_test.cpp
  on_every_rank/tensor_parallel_test.cpp
  on_every_rank/trained_only_test.cpp
  on_every_rank/warmup_lr_test.cpp
  on_every_rank/weights_test.cpp)
ddplaunch_batch_size(on_every_rank 18)
target_link_libraries(on_every_rank PRIVATE GTest::gmock)
target_compile_definitions(on_every_rank PRIVATE DDPLAUNCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

function(run_on_ranks suite backends)
  foreach(backend ${backends})
    foreach(ranks ${ARGN})
      add_integration_test(${suite}.${backend}.${ranks}_ranks
        ddplaunch_launcher --device cpu --backend ${backend} --nproc ${ranks}
        --collective-timeout 2m $<TARGET_FILE:on_every_rank> --gtest_filter=${suite}*)
    endforeach()
  endforeach()
endfunction()
run_on_ranks(Collectives "shm;gloo" 1 2 3 8)
run_on_ranks(Collectives gloo 6)
run_on_ranks(Gradients "shm;gloo" 1 2 3)
run_on_ranks(Graphs "shm;gloo" 1 2 3)
run_on_ranks(Models "shm;gloo" 1 2 3)
run_on_ranks(Loader shm 1 2 3)
run_on_ranks(Sampling shm 1 3)
run_on_ranks(Streams shm 1 3)
run_on_ranks(Streams gloo 2)
run_on_ranks(Scatter shm 1 3)
run_on_ranks(Context shm 1 3)
run_on_ranks(Optimizers shm 1)
run_on_ranks(Checkpoints shm 1 3)
run_on_ranks(Checkpoints gloo 2)
run_on_ranks(Weights shm 1)
run_on_ranks(FineTuning shm 1 3)
run_on_ranks(FineTuning gloo 2)
run_on_ranks(Modes shm 1)
run_on_ranks(Modes "shm;gloo" 2 3)
run_on_ranks(Modes gloo 4)
run_on_ranks(Sharded "shm;gloo" 3)
run_on_ranks(Precision shm 1 3)
run_on_ranks(Precision gloo 2)
run_on_ranks(Sequences shm 1 3)
run_on_ranks(SyncBatchNorm shm 1 3)
run_on_ranks(SyncBatchNorm gloo 4)
foreach(suite Batches Captured Losses NonFinite OnDevice Recompute State)
  run_on_ranks(${suite} shm 1 3)
  run_on_ranks(${suite} gloo 2)
endforeach()
run_on_ranks(StoredModel shm 1)
run_on_ranks(RandomLoops shm 1 3 4)
run_on_ranks(RandomLoops gloo 2)

run_on_ranks(Groups shm 1 8)
run_on_ranks(Groups gloo 4)

# Each mesh is REPLICATExSHARDxTENSOR. The backend may be "simulated".
set(simulated_environment
  "RIG_DEVICES=libsim_devices.so;LD_LIBRARY_PATH=$<TARGET_FILE_DIR:sim_devices>")
function(run_on_meshes suite backend)
  set(launcher ddplaunch_launcher --device cpu --backend ${backend})
  if(backend STREQUAL simulated)
    set(launcher rig_launcher --strict-placement)
  endif()
  foreach(mesh ${ARGN})
    string(REPLACE x * product ${mesh})
    math(EXPR ranks ${product})
    string(REGEX REPLACE x.*x , axes ${mesh})
    add_integration_test(${suite}.${backend}.${mesh} ${launcher} --nproc ${ranks}
      --collective-timeout 2m $<TARGET_FILE:on_every_rank> --mesh=${axes} --gtest_filter=${suite}*)
    set_property(TEST ${suite}.${backend}.${mesh} PROPERTY ENVIRONMENT "${simulated_environment}")
  endforeach()
endfunction()
run_on_meshes(TensorParallel shm 1x1x1 1x2x3 2x2x2)
run_on_meshes(TensorParallel gloo 2x1x2)
run_on_meshes(TensorParallel simulated 1x2x2)
run_on_meshes(Modes shm 1x4x1 2x2x1)
run_on_meshes(RandomLoops shm 2x3x1)
set_property(TEST TensorParallel.shm.1x2x3 APPEND PROPERTY LABELS quick libtorch)

function(label_runs label)
  list(TRANSFORM ARGN APPEND _ranks)
  set_property(TEST ${ARGN} APPEND PROPERTY LABELS ${label})
endfunction()
label_runs(quick Checkpoints.shm.1 Collectives.shm.2 Context.shm.3 Modes.shm.2 Gradients.shm.2
  Gradients.gloo.2 Graphs.shm.2 Loader.shm.2 Models.shm.2 Optimizers.shm.1 Precision.shm.3
  Scatter.shm.3 Sequences.shm.3 Sharded.shm.3 SyncBatchNorm.shm.3 Weights.shm.1
  Batches.shm.3 Losses.shm.3 NonFinite.shm.3 RandomLoops.shm.3 Recompute.shm.3 State.shm.3
  Captured.shm.3 OnDevice.shm.3)
label_runs(quick FineTuning.shm.3)
label_runs(libtorch FineTuning.shm.1)
label_runs(quick Sampling.shm.3 Streams.shm.3)
# These lean on LibTorch's arithmetic and on its private interfaces, which differ by version.
label_runs(libtorch Modes.shm.3 Modes.gloo.2 Gradients.shm.1 Gradients.shm.2 Gradients.shm.3
  Gradients.gloo.1 Gradients.gloo.2 Gradients.gloo.3 Optimizers.shm.1 Precision.gloo.2
  Sequences.shm.3 Sharded.shm.3 Sharded.gloo.3 SyncBatchNorm.shm.3 Weights.shm.1
  Batches.shm.3 Losses.shm.3 RandomLoops.shm.3 Recompute.shm.3 State.shm.3
  Captured.shm.3 OnDevice.shm.3 StoredModel.shm.1)

# The simulator has no sparse tensors.
set(sparse_tests *Sparse*:Models.TiedWeights:Graphs.EachRankMayUseOtherParameters)
function(run_on_simulated_devices suite devices)
  set(name ${suite}.simulated.${devices})
  add_test(NAME ${name} COMMAND rig_launcher --devices ${devices} --strict-placement
    --collective-timeout 2m $<TARGET_FILE:on_every_rank> --gtest_filter=${suite}*-${sparse_tests})
  set_tests_properties(${name} PROPERTIES LABELS placement TIMEOUT 600 ENVIRONMENT
    "${simulated_environment}")
endfunction()
foreach(suite Placement Checkpoints Collectives Context Gradients Graphs Loader Models Scatter Weights
    Modes Sharded SyncBatchNorm Batches Losses NonFinite RandomLoops Recompute State Captured OnDevice)
  run_on_simulated_devices(${suite} 0-2)
endforeach()
run_on_simulated_devices(FineTuning 0-2)
run_on_simulated_devices(Sampling 0-2)
run_on_simulated_devices(Streams 0-2)
run_on_simulated_devices(Spread 0,2)
set_property(TEST Gradients.simulated.0-2 OnDevice.simulated.0-2 Weights.simulated.0-2
  APPEND PROPERTY LABELS libtorch)
run_on_simulated_devices(FourDevices 0-3)
run_on_simulated_devices(Groups 0-3)

# Exported code runs only on the version that has compiled it, and our Pythons have 2.11 or later.
if(Torch_VERSION VERSION_GREATER_EQUAL 2.11)
  include(exported_models.cmake)
endif()

function(add_gpu_test name gpus_needed)
  add_test(NAME Gpu.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu_test.sh ${gpus_needed} ${ARGN})
  set_tests_properties(Gpu.${name} PROPERTIES
    LABELS gpu SKIP_RETURN_CODE 77 TIMEOUT 600 RESOURCE_LOCK gpus)
endfunction()
add_test(NAME Gpu.a_missing_gpu_fails_if_it_is_required
  COMMAND sh -c "REQUIRE_GPUS=999 \"$0\" 999 true; test $? = 1 && { \"$0\" 999 true; test $? = 77; }"
    ${CMAKE_CURRENT_SOURCE_DIR}/gpu_test.sh)
set_tests_properties(Gpu.a_missing_gpu_fails_if_it_is_required PROPERTIES LABELS unit)
if(DDPLAUNCH_WITH_CUDA)
  set(launcher $<TARGET_FILE:ddplaunch_launcher>)
  set(all_on_every_rank $<TARGET_FILE:on_every_rank> 
    --gtest_filter=-Placement.*:Spread.*:FourDevices.*:Compiled*:TensorParallel*:AcrossNodes*)
  add_gpu_test(check 1 ${launcher} check --device cuda)
  foreach(ranks 1 2 3)
    add_gpu_test(on_every_rank.${ranks}_ranks ${ranks} ${launcher} --device cuda --nproc ${ranks}
      --strict-placement ${all_on_every_rank})
  endforeach()
  foreach(ranks 2 3)
    add_gpu_test(on_every_rank.${ranks}_ranks_on_one_gpu 1 ${CMAKE_CURRENT_SOURCE_DIR}/share_one_gpu.sh
      ${ranks} ${launcher} --device cuda ${all_on_every_rank})
  endforeach()
  add_gpu_test(gpu_0_is_left_alone 2
    ${launcher} --devices 1 --strict-placement $<TARGET_FILE:scenarios> train_on_device)
  add_gpu_test(spread_model 2
    ${launcher} --nproc 1 --gpus-per-rank 2 --strict-placement $<TARGET_FILE:scenarios> train_spread_out)
endif()

# Against Python's DistributedDataParallel.
foreach(case "mlp;3" "conv;2" "transformer;2" "wide;2")
  list(JOIN case . name)
  add_integration_test(PythonDdp.${name}_ranks ${DDPLAUNCH_PEER_PYTHON} -B
    ${PROJECT_SOURCE_DIR}/tests/bench/compare_losses.py ${PROJECT_BINARY_DIR} ${case})
endforeach()

add_integration_test(PythonWeights.in_both_directions ${DDPLAUNCH_PEER_PYTHON} -B
  ${CMAKE_CURRENT_SOURCE_DIR}/python_weights_test.py ${PROJECT_BINARY_DIR})

add_integration_test(Gpt2Lora.follows_peft ${DDPLAUNCH_PEER_PYTHON} -B
  ${CMAKE_CURRENT_SOURCE_DIR}/gpt2_lora_test.py ${PROJECT_BINARY_DIR})

if(TARGET data_files)
  add_integration_test(DataFiles.that_python_has_written ${DDPLAUNCH_PEER_PYTHON} -B
    ${CMAKE_CURRENT_SOURCE_DIR}/data_files_test.py ${PROJECT_BINARY_DIR})
endif()

foreach(place OnATerminal InALog InFiles)
  add_integration_test(Watching.${place} ${DDPLAUNCH_VIEWERS_PYTHON} -B
    ${CMAKE_CURRENT_SOURCE_DIR}/watching_test.py ${PROJECT_BINARY_DIR} ${place})
endforeach()

add_integration_test(Install.builds_and_runs_trainers
  ${PROJECT_SOURCE_DIR}/tests/packaging/moved_install_test.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR}
  ${CMAKE_CXX_COMPILER} $<TARGET_EXISTS:data_files>)
# Long tests start first, so that no core is idle at the end.
set_tests_properties(Install.builds_and_runs_trainers PROPERTIES COST 100)
