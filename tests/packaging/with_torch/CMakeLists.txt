# A project that asks for LibTorch itself, and has a program that uses it without ddplaunch.
cmake_minimum_required(VERSION 3.25)
project(with_torch LANGUAGES CXX)

find_package(ddplaunch REQUIRED)
find_package(Torch REQUIRED)

add_executable(plain plain.cpp)
target_link_libraries(plain PRIVATE ${TORCH_LIBRARIES})
