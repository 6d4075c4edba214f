# For STRAIT_SANITIZE. Instrumented code is slow to compile, so most of it is not optimised, it has
# only line numbers, and the CPU's kernels are built for one instruction set.
add_compile_options(-fsanitize=${STRAIT_SANITIZE} -fno-sanitize-recover=all -g1
  $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
add_link_options(-fsanitize=${STRAIT_SANITIZE})
add_compile_definitions(HWY_COMPILE_ONLY_STATIC)
set(CMAKE_BUILD_TYPE Sanitize)  # which has no flags

function(optimise_what_runs_long)
  foreach(target strait_base strait_cpu strait_plan ops_test)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE -O1)
    endif()
  endforeach()
endfunction()
if(STRAIT_SANITIZE MATCHES fuzzer)
  add_compile_options(-O1)
else()
  cmake_language(DEFER CALL optimise_what_runs_long)
endif()

# A back end's buffers are parts of one mapping, in which only a span knows its bounds.
if(STRAIT_SANITIZE MATCHES address)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()
