# The wheel's dependencies, under the names that the other builds get from find_package.
include(CMakePackageConfigHelpers)
include(CheckSourceRuns)

# This function's symbol is the newest that the worker takes from the system's libstdc++.
check_source_runs(CXX [[
  #include <charconv>
  int main(int, char** argv) {
    double number;
    std::from_chars(argv[0], argv[0], number);
  }]] DDPLAUNCH_SYSTEM_IS_NEW_ENOUGH)
if(NOT DDPLAUNCH_SYSTEM_IS_NEW_ENOUGH)
  unset(DDPLAUNCH_SYSTEM_IS_NEW_ENOUGH CACHE)
  message(FATAL_ERROR "A test program does not run here. ddplaunch's wheel needs the libstdc++ of "
    "GCC 11 or later, as Debian 12, Ubuntu 22.04 and RHEL 9 have. Install that, or use "
    "scripts/install, which brings its own.")
endif()

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m; print(m.distribution('torch').locate_file(''))"
  OUTPUT_VARIABLE site_packages OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
if(failed OR NOT EXISTS ${site_packages}/nvidia/cu13/include/crt OR
   NOT EXISTS ${site_packages}/torch/lib/libtorch_cuda.so)
  message(FATAL_ERROR "${Python_EXECUTABLE} lacks torch's wheel for CUDA 13, or CUDA's headers. Install "
    "the build requirements that pyproject.toml lists, from pip's default index.")
endif()
file(READ ${site_packages}/torch/version.py facts)
string(REGEX MATCH "__version__ = '(([0-9.]+)[^']*)'" _ "${facts}")
set(DDPLAUNCH_TORCH_WHEEL ${CMAKE_MATCH_1})  # With its variant, as in 2.11.0+cu130.
set(torch_release ${CMAKE_MATCH_2})
string(REGEX MATCH "\ncuda[^=]*= '([0-9]+)\\.([0-9]+)'" _ "${facts}")
set(CUDAToolkit_VERSION_MAJOR ${CMAKE_MATCH_1})
set(CUDAToolkit_VERSION_MINOR ${CMAKE_MATCH_2})

# Writes a CMake package for the torch wheel in `site_packages`.
function(ddplaunch_write_torch_package folder site_packages)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/TorchConfig.cmake.in ${folder}/TorchConfig.cmake @ONLY)
  write_basic_package_version_file(${folder}/TorchConfigVersion.cmake
    VERSION ${torch_release} COMPATIBILITY AnyNewerVersion)
endfunction()
set(Torch_DIR ${PROJECT_BINARY_DIR}/torch)
ddplaunch_write_torch_package(${Torch_DIR} ${site_packages})
ddplaunch_find_libtorch()

# Messages name source files, and must not name this machine's folders. The last match counts.
add_compile_options(-ffile-prefix-map=${PROJECT_SOURCE_DIR}/= -ffile-prefix-map=${PROJECT_BINARY_DIR}/=
  -ffile-prefix-map=${toolchain}/= -ffile-prefix-map=${site_packages}/=)
# An RPATH, as torch has: it comes before LD_LIBRARY_PATH, which may name another LibTorch.
add_link_options(LINKER:--disable-new-dtags LINKER:--as-needed)

# conda-forge's builds of Boost.JSON and spdlog need a newer libstdc++ than the system's, which the
# worker shares with the trainer. So these are compiled from their headers.
find_package(Boost 1.88 CONFIG REQUIRED COMPONENTS process stacktrace_from_exception)
file(CONFIGURE OUTPUT boost_json.cpp CONTENT "#include <boost/json/src.hpp>\n")
add_library(ddplaunch_boost_json STATIC ${PROJECT_BINARY_DIR}/boost_json.cpp)
target_link_libraries(ddplaunch_boost_json PUBLIC Boost::headers)
add_library(Boost::json ALIAS ddplaunch_boost_json)

add_library(fmt::fmt INTERFACE IMPORTED)
target_include_directories(fmt::fmt INTERFACE ${toolchain}/include)
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
find_package(Threads REQUIRED)
add_library(spdlog::spdlog INTERFACE IMPORTED)
target_compile_definitions(spdlog::spdlog INTERFACE SPDLOG_FMT_EXTERNAL)
target_link_libraries(spdlog::spdlog INTERFACE fmt::fmt)
# Before glibc 2.34, these are libraries of their own.
link_libraries($<BUILD_INTERFACE:Threads::Threads> $<BUILD_INTERFACE:rt>)
