# cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=/where/strait/is
cmake_minimum_required(VERSION 3.16)
project(strait_examples LANGUAGES CXX)

find_package(strait 0.1 REQUIRED)

add_executable(questions questions.cc)
target_compile_features(questions PRIVATE cxx_std_17)
target_link_libraries(questions PRIVATE strait::strait)
