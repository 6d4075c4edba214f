add_subdirectory(cpu)

add_library(strait_backend STATIC devices.cc read_value.cc)
target_link_libraries(strait_backend PUBLIC strait_plan strait_cpu PRIVATE ${CMAKE_DL_LIBS})

if(STRAIT_TESTS)
  add_subdirectory(reference)
endif()

if(STRAIT_CUDA)
  add_subdirectory(cuda)
  add_dependencies(strait_backend strait_cuda)
endif()
