add_library(ddplaunch_proto STATIC
  checkpoint_listing.cpp
  cluster.cpp
  control.cpp
  json.cpp
  manifest.cpp
  messages.cpp
  standby.cpp
  status_table.cpp
  trainer_note.cpp)
target_include_directories(ddplaunch_proto SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(ddplaunch_proto PUBLIC ddplaunch_common PRIVATE Boost::json)
set_target_properties(ddplaunch_proto PROPERTIES UNITY_BUILD ON)
