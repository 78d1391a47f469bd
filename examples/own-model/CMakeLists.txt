cmake_minimum_required(VERSION 4.4)
project(own_model LANGUAGES CXX)

find_package(tandem 0.2 REQUIRED)
add_executable(own-model main.cpp)
target_link_libraries(own-model PRIVATE tandem::tandem)
