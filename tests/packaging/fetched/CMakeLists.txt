cmake_minimum_required(VERSION 3.25)
set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug")
project(train LANGUAGES CXX)

include(FetchContent)
FetchContent_Declare(ddplaunch GIT_REPOSITORY ${DDPLAUNCH_GIT_URL} GIT_TAG origin/HEAD)
FetchContent_MakeAvailable(ddplaunch)
ddplaunch_add_trainer(train train.cpp)

set_property(TARGET train PROPERTY INSTALL_RPATH $ORIGIN)
install(TARGETS train DESTINATION lib)
