find_package(PkgConfig REQUIRED)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8>=10.40)

# Every weight passes through these. Without traps, the compiler may vectorise their branches.
set(hot_sources column_order.cc fp8.cc int4.cc module.cc nvfp4.cc on_load.cc)
set_source_files_properties(${hot_sources} TARGET_DIRECTORY strait_checkpoint
  PROPERTIES COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math")
# These run once a module, so optimising them would only slow the first build.
set(cold_sources checkpoint.cc read_recipe.cc recipe.cc)
set_source_files_properties(${cold_sources} TARGET_DIRECTORY strait_checkpoint
  PROPERTIES COMPILE_OPTIONS -Og)

target_sources(strait_checkpoint PRIVATE ${hot_sources} ${cold_sources})
target_link_libraries(strait_checkpoint PRIVATE PkgConfig::pcre2)
