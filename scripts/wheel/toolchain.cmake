# Read before project(). Few systems have a Boost that is new enough, so the wheel's build fetches
# its libraries, and a compiler that suits them.
cmake_host_system_information(RESULT system QUERY OS_NAME OS_PLATFORM)
if(NOT system STREQUAL "Linux;x86_64")
  list(JOIN system " " system)
  message(FATAL_ERROR "ddplaunch runs only on x86-64 Linux, and this system is ${system}.")
endif()

set(DDPLAUNCH_CONDA_CHANNEL conda-forge CACHE STRING "conda-forge, or the URL of a mirror of it")
set(toolchain ${CMAKE_BINARY_DIR}/toolchain)
message(STATUS "Fetching a compiler and libraries from ${DDPLAUNCH_CONDA_CHANNEL}")
execute_process(RESULT_VARIABLE failed COMMAND
  ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/fetch_toolchain.py ${DDPLAUNCH_CONDA_CHANNEL} ${toolchain})
if(failed)
  message(FATAL_ERROR "Could not fetch a compiler and libraries from ${DDPLAUNCH_CONDA_CHANNEL}, for the "
    "reason above. If this machine cannot reach conda-forge, give pip a mirror of it with "
    "--config-settings cmake.define.DDPLAUNCH_CONDA_CHANNEL=URL, or install a wheel that was built "
    "elsewhere.")
endif()

set(CMAKE_CXX_COMPILER ${toolchain}/bin/x86_64-conda-linux-gnu-g++)
list(PREPEND CMAKE_PREFIX_PATH ${toolchain})
set(CMAKE_INSTALL_LIBDIR lib)

# A compiler that reads LibTorch's headers takes about 2 GB.
cmake_host_system_information(RESULT free_mib QUERY AVAILABLE_PHYSICAL_MEMORY)
include(ProcessorCount)
ProcessorCount(cores)
math(EXPR jobs "${free_mib} / 2000")
if(jobs GREATER cores)
  set(jobs ${cores})
endif()
if(jobs LESS 1)
  set(jobs 1)
endif()
set_property(GLOBAL APPEND PROPERTY JOB_POOLS compilers=${jobs})
set(CMAKE_JOB_POOL_COMPILE compilers)
