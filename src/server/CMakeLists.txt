if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/api/CMakeLists.txt)
  add_subdirectory(api)
endif()
