add_executable(scripted_serve scripted_serve.cc)
target_include_directories(scripted_serve PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(scripted_serve PRIVATE strait_serve)
target_compile_options(scripted_serve PRIVATE -O0)
