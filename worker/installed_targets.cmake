# The library and the programs that an installation has.
add_library(ddplaunch SHARED)
add_library(ddplaunch::ddplaunch ALIAS ddplaunch)
file(GLOB_RECURSE public_headers CONFIGURE_DEPENDS include/*.h)
target_sources(ddplaunch PUBLIC FILE_SET HEADERS BASE_DIRS ${public_dirs}
  FILES ${public_headers} ${CMAKE_CURRENT_BINARY_DIR}/include/ddplaunch/version.h)
target_compile_features(ddplaunch PUBLIC cxx_std_20)
target_link_libraries(ddplaunch PUBLIC torch PRIVATE ddplaunch_runtime)
target_link_options(ddplaunch PRIVATE LINKER:-z,defs LINKER:--exclude-libs,ALL)
ddplaunch_install_target(ddplaunch FILE_SET HEADERS)

# What an executable links, be it the worker or a trainer.
add_library(ddplaunch_program INTERFACE)
add_library(ddplaunch::program ALIAS ddplaunch_program)
set_target_properties(ddplaunch_program PROPERTIES EXPORT_NAME program)
# The loader takes each symbol from the first library that has it. Boost's notes where exceptions
# are thrown, so it comes before libstdc++. That comes before LibTorch, since PyTorch's wheel exports
# a std::filesystem::remove_all that crashes.
get_target_property(throw_sites Boost::stacktrace_from_exception LOCATION)
if(DDPLAUNCH_BUILD_WHEEL)  # The wheel carries a copy.
  cmake_path(GET throw_sites FILENAME name)
  set(throw_sites $<BUILD_INTERFACE:${throw_sites}> $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/lib/${name}>)
endif()
target_link_libraries(ddplaunch_program INTERFACE
  -Wl,--push-state,--no-as-needed ${throw_sites} -Wl,-lstdc++,--pop-state ddplaunch)
# conda's linker does not follow an RPATH to the libraries that ours needs, and the system's finds
# an older libstdc++ than the loader will.
target_link_options(ddplaunch_program INTERFACE LINKER:--allow-shlib-undefined)
install(TARGETS ddplaunch_program EXPORT ddplaunch-targets)

add_executable(ddplaunch_worker main.cpp)
set_target_properties(ddplaunch_worker PROPERTIES OUTPUT_NAME ddplaunch-worker EXPORT_NAME worker)
target_include_directories(ddplaunch_worker PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ddplaunch_worker PRIVATE ddplaunch_program)
ddplaunch_install_target(ddplaunch_worker)
