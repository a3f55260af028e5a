# What the wheel has besides an ordinary installation, which goes to site-packages/ddplaunch.

# Installs libraries of the toolchain, under the names that the loader asks for: a wheel has no links.
function(ddplaunch_carry destination)
  foreach(name IN LISTS ARGN)
    set(copy ${PROJECT_BINARY_DIR}/${destination}/${name})
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${destination})
    execute_process(COMMAND ${CMAKE_STRIP} --strip-unneeded -o ${copy} ${toolchain}/lib/${name}
      COMMAND_ERROR_IS_FATAL ANY)
    install(PROGRAMS ${copy} DESTINATION ${destination})
  endforeach()
endfunction()

ddplaunch_carry(lib libboost_stacktrace_from_exception.so.${Boost_VERSION})
# The launcher's have a folder of their own, so that no trainer takes them in place of the system's.
set(boost process filesystem system context date_time)
list(TRANSFORM boost REPLACE "(.+)" "libboost_\\1.so.${Boost_VERSION}")
ddplaunch_carry(lib/launcher ${boost} libstdc++.so.6 libhwloc.so.15 libxml2.so.16 libiconv.so.2 libz.so.1)
install(DIRECTORY ${toolchain}/licences/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses/carried)

set_target_properties(ddplaunch_launcher ddplaunch_worker ddplaunch PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF)
set_property(TARGET ddplaunch_launcher PROPERTY INSTALL_RPATH $ORIGIN/../lib/launcher)
set_property(TARGET ddplaunch_worker ddplaunch
  PROPERTY INSTALL_RPATH $ORIGIN/../lib $ORIGIN/../../torch/lib $ORIGIN/../../nvidia/cu13/lib)
# The linker does not follow those to the libraries that these need.
target_link_options(ddplaunch_launcher PRIVATE LINKER:-rpath-link,${toolchain}/lib)

target_sources(ddplaunch PRIVATE ${CMAKE_CURRENT_LIST_DIR}/older_wait.cpp)
target_link_options(ddplaunch PRIVATE LINKER:--wrap=_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE)

add_executable(ddplaunch_wheel_command ${PROJECT_SOURCE_DIR}/launcher/wheel_command.cpp)
target_link_libraries(ddplaunch_wheel_command PRIVATE ddplaunch_common)
# Loading libstdc++ would take longer than all else that it does.
target_link_options(ddplaunch_wheel_command PRIVATE -static-libstdc++ -static-libgcc -s LINKER:--gc-sections)
install(PROGRAMS $<TARGET_FILE:ddplaunch_wheel_command> DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME ddplaunch)

ddplaunch_write_torch_package(${built_package}/torch [[${CMAKE_CURRENT_LIST_DIR}/../../../../..]])
set(forwarding ${SKBUILD_DATA_DIR}/share/cmake/ddplaunch)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/forwarding-config.cmake DESTINATION ${forwarding}
  RENAME ddplaunch-config.cmake)
install(FILES ${built_package}/ddplaunch-config-version.cmake DESTINATION ${forwarding})
