foreach(path examples/starter/.gitignore examples/starter/CMakeLists.txt examples/starter/README.md
    examples/starter/train.cpp scripts/completion/ddplaunch.bash scripts/completion/ddplaunch.fish
    scripts/completion/ddplaunch.zsh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${path})
  file(READ ${PROJECT_SOURCE_DIR}/${path} text)
  string(APPEND embedded_entries "{\"${path}\", R\"file(${text})file\"},\n")
endforeach()
configure_file(cli/embedded_files.cpp.in embedded_files.cpp @ONLY)

add_library(ddplaunch_launcher_parts STATIC
  ${CMAKE_CURRENT_BINARY_DIR}/embedded_files.cpp
  cli/cluster_flags.cpp
  cli/commands.cpp
  cli/flag_set.cpp
  cli/inspect.cpp
  cli/launch_flags.cpp
  cli/parse.cpp
  cli/queries.cpp
  cluster/gpus.cpp
  cluster/job_spec.cpp
  cluster/node_plan.cpp
  cluster/numa.cpp
  cluster/program.cpp
  cluster/torch_wheel.cpp
  daemon/cluster_node.cpp
  daemon/control_server.cpp
  daemon/daemon.cpp
  daemon/job_directory.cpp
  daemon/local_ranks.cpp
  daemon/progress_display.cpp
  daemon/requests.cpp
  leader/etcd_lease.cpp
  leader/hang_detector.cpp
  leader/leader.cpp
  leader/nodes.cpp
  leader/voting.cpp
  net/admission.cpp
  net/dial.cpp
  net/etcd_client.cpp
  net/link.cpp
  net/rendezvous.cpp
  output/capture.cpp
  output/lines.cpp
  output/log_layout.cpp
  output/output.cpp
  output/writer.cpp
  process/attempt.cpp
  process/descendants.cpp
  process/guard.cpp
  process/signal_reader.cpp
  process/spawn.cpp
  process/standby.cpp
  process/store_server.cpp
  report/check_report.cpp
  report/job_text.cpp
  report/summary.cpp
  supervisor/hang.cpp
  supervisor/membership.cpp
  supervisor/node_list.cpp
  supervisor/outcome.cpp
  supervisor/supervisor.cpp)
# Asio's headers take longer than any of these files.
set_target_properties(ddplaunch_launcher_parts PROPERTIES UNITY_BUILD ON)
ddplaunch_batch_size(ddplaunch_launcher_parts 13)
target_compile_definitions(ddplaunch_launcher_parts
  PRIVATE DDPLAUNCH_VERSION="${PROJECT_VERSION}" DDPLAUNCH_LIBTORCH_VERSION="${Torch_VERSION}"
          DDPLAUNCH_BUILT_WITH="LibTorch ${Torch_VERSION}, ${cuda_versions}"
          DDPLAUNCH_TORCH_WHEEL="${DDPLAUNCH_TORCH_WHEEL}")
target_include_directories(ddplaunch_launcher_parts SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
target_link_libraries(ddplaunch_launcher_parts
  PUBLIC ddplaunch_proto
  PRIVATE Boost::json Boost::process CLI11::CLI11 ${HWLOC_LIBRARY} ${CMAKE_DL_LIBS} util)

add_executable(ddplaunch_launcher main.cpp)
set_target_properties(ddplaunch_launcher PROPERTIES OUTPUT_NAME ddplaunch EXPORT_NAME launcher)
target_compile_definitions(ddplaunch_launcher
  PRIVATE DDPLAUNCH_WORKER_HAS_CUDA=$<IF:$<BOOL:${DDPLAUNCH_WITH_CUDA}>,true,false>)
target_link_libraries(ddplaunch_launcher PRIVATE ddplaunch_launcher_parts)
add_executable(ddplaunch::launcher ALIAS ddplaunch_launcher)
ddplaunch_install_target(ddplaunch_launcher)
