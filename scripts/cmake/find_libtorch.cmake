# find_package(Torch), around the faults of its CMake package. Arguments go to find_package.
macro(ddplaunch_find_libtorch)
  # We compile no kernels, but left unset this makes LibTorch look for a GPU to build for.
  if(NOT DEFINED TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
    set(TORCH_CUDA_ARCH_LIST 8.0)
  endif()
  # LibTorch's package always warns, of a Kineto library that it does not need and of CUDA settings
  # that it has made itself. Its errors still show, and so does the rest with --log-level=STATUS.
  set(ddplaunch_callers_log_level "${CMAKE_MESSAGE_LOG_LEVEL}")
  set(CMAKE_MESSAGE_LOG_LEVEL ERROR)
  find_package(Torch ${ARGN} CONFIG REQUIRED)
  set(CMAKE_MESSAGE_LOG_LEVEL "${ddplaunch_callers_log_level}")
  # With no MKL development files, this property would put /lib/intel64 into every RPATH.
  if(TARGET caffe2::mkl AND NOT MKL_ROOT)
    set_property(TARGET caffe2::mkl PROPERTY INTERFACE_LINK_DIRECTORIES "")
  endif()
endmacro()
