find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)

add_executable(strait
  bench.cc bench_report.cc chat.cc console.cc generate.cc inspect.cc line_reader.cc main.cc
  measure.cc report.cc score.cc stream.cc)
target_link_libraries(strait PRIVATE strait_engine strait_model CLI11::CLI11 PkgConfig::libedit)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS STRAIT_VERSION="${PROJECT_VERSION}")

# The commands parse, wait and print, so optimising them would only slow the first build. The
# exception goes over every byte of an input.
target_compile_options(strait PRIVATE -O0)
set_source_files_properties(console.cc PROPERTIES COMPILE_OPTIONS -O1)
