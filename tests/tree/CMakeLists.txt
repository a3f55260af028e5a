# Tests of the sources and the manual themselves.
function(add_tree_test name script)
  add_test(NAME Tree.${name}
    COMMAND ${DDPLAUNCH_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(Tree.${name} PROPERTIES LABELS unit TIMEOUT 60)
endfunction()
add_tree_test(folder_rules folder_rules_test.py)
add_tree_test(manual manual_test.py $<TARGET_FILE:ddplaunch_launcher>)

# The manual's C++. Only scripts/test compiles it, as nothing else installs the Python.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(OUTPUT manual.cpp DEPENDS manual.py ${pages}
  COMMAND ${DDPLAUNCH_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/manual.py manual.cpp)
add_library(manual OBJECT EXCLUDE_FROM_ALL manual.cpp)
set_target_properties(manual PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(manual PRIVATE -Wno-shadow -Wno-unused)
target_link_libraries(manual PRIVATE ddplaunch::ddplaunch)
