find_package(GTest REQUIRED)

add_custom_target(unit_tests)

# strait_test(NAME SOURCES ... LIBRARIES ...) builds a GoogleTest program and registers it.
function(strait_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
  add_dependencies(unit_tests ${name})
endfunction()

foreach(part support text hub checkpoint gguf plan ops engine)
  add_subdirectory(${part})
endforeach()
if(STRAIT_SERVER)
  add_subdirectory(grammar)
  add_subdirectory(fuzz)
endif()
if(TARGET strait_serve)
  add_subdirectory(server)
endif()
