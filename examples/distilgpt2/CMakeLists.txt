cmake_minimum_required(VERSION 3.25)
set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug")
project(distilgpt2 LANGUAGES CXX)

find_package(ddplaunch REQUIRED)
ddplaunch_add_trainer(distilgpt2 train.cpp)
