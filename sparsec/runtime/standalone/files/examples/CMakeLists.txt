cmake_minimum_required(VERSION 3.13)
project(run C)

find_package(sparsec REQUIRED PATHS "${CMAKE_CURRENT_LIST_DIR}/..")
add_executable(run run.c)
target_link_libraries(run PRIVATE sparsec::sparsec)
