# Tests of the sources and the manual themselves.
function(add_tree_test name script)
  add_test(NAME Tree.${name}
    COMMAND ${DDPLAUNCH_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(Tree.${name} PROPERTIES LABELS unit TIMEOUT 60)
endfunction()
add_tree_test(folder_rules folder_rules_test.py)
