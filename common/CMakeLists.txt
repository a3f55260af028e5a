add_library(ddplaunch_common STATIC
  cores.cpp
  debugger.cpp
  environment.cpp
  files.cpp
  free_memory.cpp
  log.cpp
  network.cpp
  rank_sources.cpp
  secret.cpp
  settings.cpp
  slurm.cpp
  units.cpp)
set_target_properties(ddplaunch_common PROPERTIES UNITY_BUILD ON)
target_include_directories(ddplaunch_common PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ddplaunch_common PUBLIC fmt::fmt Boost::headers PRIVATE spdlog::spdlog)
