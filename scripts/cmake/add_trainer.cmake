# ddplaunch_add_trainer(NAME [EXECUTABLE] SOURCE...) adds an ordinary target that makes NAME.so, or
# the program NAME.
function(ddplaunch_add_trainer name)
  cmake_parse_arguments(PARSE_ARGV 1 is EXECUTABLE "" "")
  if(is_EXECUTABLE)
    add_executable(${name} ${is_UNPARSED_ARGUMENTS} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/trainer_main.cpp)
    target_link_libraries(${name} PRIVATE ddplaunch::program)
  else()
    add_library(${name} MODULE ${ARGN})
    set_target_properties(${name} PROPERTIES PREFIX "")
    target_link_libraries(${name} PRIVATE ddplaunch::ddplaunch)
    # A missing definition should fail the build, and not the job.
    target_link_options(${name} PRIVATE LINKER:-z,defs)
    # Its libraries are known only once all of the project has been read.
    cmake_language(EVAL CODE "cmake_language(DEFER DIRECTORY [=[${CMAKE_SOURCE_DIR}]=]
      CALL _ddplaunch_make_position_independent ${name})")
  endif()
  # So that a trainer that is installed still finds LibTorch and ddplaunch.
  set_target_properties(${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

# Code that goes into a shared library must be, and CMake's static libraries are not by default.
function(_ddplaunch_make_position_independent trainer)
  set(pending ${trainer})
  set(seen)
  while(pending)
    list(POP_FRONT pending target)
    string(REGEX REPLACE "^\\$<(LINK_ONLY|BUILD_INTERFACE):(.*)>$" "\\2" target "${target}")
    if(NOT TARGET "${target}" OR target IN_LIST seen)
      continue()
    endif()
    list(APPEND seen ${target})
    get_property(aliased TARGET ${target} PROPERTY ALIASED_TARGET)
    if(aliased)
      list(APPEND pending ${aliased})
      continue()
    endif()
    set_property(TARGET ${target} PROPERTY POSITION_INDEPENDENT_CODE ON)
    foreach(property LINK_LIBRARIES INTERFACE_LINK_LIBRARIES)
      get_property(libraries TARGET ${target} PROPERTY ${property})
      list(APPEND pending ${libraries})
    endforeach()
  endwhile()
endfunction()
