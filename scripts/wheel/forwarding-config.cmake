# CMake looks here when the environment's bin is in PATH. The package itself is in site-packages,
# whose path depends on Python's version.
execute_process(COMMAND "${CMAKE_CURRENT_LIST_DIR}/../../../bin/ddplaunch" --print-package-folder
  OUTPUT_VARIABLE ddplaunch_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include("${ddplaunch_folder}/lib/cmake/ddplaunch/ddplaunch-config.cmake")
