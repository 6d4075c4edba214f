find_path(BOOST_INCLUDE_DIR boost/beast.hpp REQUIRED)  # the headers alone come with no CMake package
find_package(OpenSSL REQUIRED)
# Its CMake package would also ask for the dependencies of its own server and client.
find_package(PkgConfig REQUIRED)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)

add_subdirectory(api)

# On its own, since the library reads requests too.
add_library(strait_json_body STATIC json_body.cc)
target_link_libraries(strait_json_body PUBLIC strait_text)
target_include_directories(strait_json_body SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})

add_library(strait_server STATIC
  call.cc connection.cc guard.cc metrics.cc routing.cc server.cc transport.cc)
target_link_libraries(strait_server
  PUBLIC strait_engine strait_json_body PRIVATE strait_api OpenSSL::Crypto PkgConfig::prometheus)
target_include_directories(strait_server SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
target_compile_definitions(strait_server PRIVATE BOOST_ASIO_NO_DEPRECATED)
set_source_files_properties(routing.cc
  PROPERTIES COMPILE_DEFINITIONS STRAIT_VERSION="${PROJECT_VERSION}")

# System calls take most of a token's time here, so full optimisation would gain nothing.
set_source_files_properties(call.cc connection.cc guard.cc metrics.cc routing.cc transport.cc
  PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(server.cc PROPERTIES COMPILE_OPTIONS -O0)

add_subdirectory(batch)
add_subdirectory(page)
target_link_libraries(strait_server PRIVATE strait_page)
