# A program that links both optional readers.
cmake_minimum_required(VERSION 3.25)
project(readers LANGUAGES CXX)

find_package(ddplaunch REQUIRED)
add_executable(train read.cpp)
target_link_libraries(train PRIVATE ddplaunch::webdataset ddplaunch::arrow)
target_link_libraries(train PRIVATE ddplaunch::program)
