include(CMakePackageConfigHelpers)

if(DDPLAUNCH_BUILD_WHEEL)
  set(config_template scripts/wheel/ddplaunch-config.cmake.in)
  set(share ${SKBUILD_DATA_DIR}/share)  # The environment's own, where shells look.
else()
  set(config_template scripts/cmake/ddplaunch-config.cmake.in)
  set(share ${CMAKE_INSTALL_DATADIR})
endif()

# The build tree has the package too, so that a project from its `ddplaunch new` builds.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ddplaunch)
set(built_package ${PROJECT_BINARY_DIR}/${package_dir})
export(EXPORT ddplaunch-targets NAMESPACE ddplaunch:: FILE ${built_package}/ddplaunch-targets.cmake)
install(EXPORT ddplaunch-targets NAMESPACE ddplaunch:: DESTINATION ${package_dir})

# The package leads a trainer's build to the very LibTorch that the worker will load.
set(dependency_prefixes ${CMAKE_PREFIX_PATH})
configure_file(${config_template} ${built_package}/ddplaunch-config.cmake @ONLY)
write_basic_package_version_file(${built_package}/ddplaunch-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
foreach(file add_trainer.cmake find_libtorch.cmake trainer_main.cpp)
  configure_file(${CMAKE_CURRENT_LIST_DIR}/${file} ${built_package}/${file} COPYONLY)
endforeach()
install(DIRECTORY ${built_package}/ DESTINATION ${package_dir} PATTERN ddplaunch-targets* EXCLUDE)

install(DIRECTORY scripts/templates DESTINATION ${share}/ddplaunch)
install(FILES LICENSE DESTINATION ${share}/ddplaunch)
install(FILES scripts/completion/ddplaunch.bash DESTINATION ${share}/bash-completion/completions RENAME ddplaunch)
install(FILES scripts/completion/ddplaunch.zsh DESTINATION ${share}/zsh/site-functions RENAME _ddplaunch)
install(FILES scripts/completion/ddplaunch.fish DESTINATION ${share}/fish/vendor_completions.d)
