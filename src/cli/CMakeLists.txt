find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)

add_library(strait_cli STATIC console.cc help.cc load_flags.cc options.cc speculative_config.cc)
target_link_libraries(strait_cli PUBLIC strait_engine CLI11::CLI11)

# A library, so that tests can serve from a scripted back end.
if(STRAIT_SERVER)
  find_package(yaml-cpp REQUIRED)
  add_library(strait_serve STATIC
    batch.cc launch_flags.cc launch_line.cc serve.cc served_model.cc vllm_flags.cc)
  target_link_libraries(strait_serve
    PRIVATE strait_batch strait_server strait_grammar yaml-cpp::yaml-cpp)
else()
  add_library(strait_serve STATIC serve_absent.cc)
endif()
target_link_libraries(strait_serve PUBLIC strait_cli)

add_executable(strait
  bench.cc bench_report.cc chat.cc generate.cc inspect.cc line_reader.cc main.cc
  measure.cc report.cc score.cc stream.cc)
target_link_libraries(strait PRIVATE strait_serve strait_model PkgConfig::libedit)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS STRAIT_VERSION="${PROJECT_VERSION}")

# The commands parse, wait and print, so optimising them would only slow the first build. The
# exception goes over every byte of an input.
foreach(target strait strait_cli strait_serve)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
set_source_files_properties(console.cc PROPERTIES COMPILE_OPTIONS -O1)
