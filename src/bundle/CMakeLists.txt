# What an installation needs that brings its own libraries. A process holds one shared library of
# each name, and a host of libstrait has often loaded an older libstdc++, OpenSSL or PCRE2. So those
# are linked in and hidden. So is fmt, whose strings must come from the same `new` as Strait's.
add_library(strait_private_runtime OBJECT fmt.cc)
target_link_libraries(strait_private_runtime PRIVATE fmt::fmt)
target_compile_options(strait_private_runtime PRIVATE -O1)
target_link_options(strait_private_runtime
  INTERFACE -static-libstdc++ LINKER:--as-needed)

find_package(OpenSSL REQUIRED)
add_library(strait_private_openssl OBJECT openssl.cc)
target_link_libraries(strait_private_openssl PRIVATE OpenSSL::Crypto)

target_link_libraries(strait PRIVATE strait_private_openssl)
if(TARGET libstrait)
  target_link_libraries(libstrait PRIVATE strait_private_openssl strait_private_runtime)
endif()
if(TARGET strait_cuda)
  target_link_libraries(strait_cuda PRIVATE strait_private_runtime)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/../library/exports.map)
  target_link_options(strait_cuda PRIVATE LINKER:--version-script=${exports},--no-undefined)
endif()
