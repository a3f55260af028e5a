# One trainer with a static and a shared library of its own, as a library and as a program.
cmake_minimum_required(VERSION 3.25)
project(own_libraries LANGUAGES CXX)

add_library(counter STATIC counter.cpp)
add_library(own::counter ALIAS counter)
add_library(helpers INTERFACE)
target_link_libraries(helpers INTERFACE own::counter)

find_package(ddplaunch REQUIRED)

add_library(model SHARED model.cpp)
target_link_libraries(model PUBLIC ddplaunch::ddplaunch)

ddplaunch_add_trainer(train train.cpp)
target_link_libraries(train PRIVATE model helpers)

ddplaunch_add_trainer(train_program EXECUTABLE train.cpp)
target_link_libraries(train_program PRIVATE model helpers)
