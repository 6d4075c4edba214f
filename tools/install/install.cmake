# What `cmake --install` and the archive hold. Every file finds the others by relative paths, and
# base/lib_folder.h relies on the names bin and lib.
include(CMakePackageConfigHelpers)

install(TARGETS strait DESTINATION bin)
install(FILES LICENSE README.md DESTINATION share/doc/strait)
install(DIRECTORY docs examples DESTINATION share/doc/strait PATTERN __pycache__ EXCLUDE)

if(TARGET libstrait)
  install(TARGETS libstrait EXPORT strait DESTINATION lib)
  install(DIRECTORY include/strait DESTINATION include)

  install(EXPORT strait NAMESPACE strait:: FILE straitConfig.cmake DESTINATION lib/cmake/strait)
  write_basic_package_version_file(straitConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  install(FILES ${PROJECT_BINARY_DIR}/straitConfigVersion.cmake DESTINATION lib/cmake/strait)

  configure_file(${CMAKE_CURRENT_LIST_DIR}/strait.pc.in strait.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/strait.pc DESTINATION lib/pkgconfig)
endif()

set(CPACK_PACKAGE_FILE_NAME strait-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
if(TARGET strait_cuda)
  install(TARGETS strait_cuda DESTINATION lib)
  get_directory_property(cuda_major DIRECTORY src/backend/cuda DEFINITION CUDAToolkit_VERSION_MAJOR)
  string(APPEND CPACK_PACKAGE_FILE_NAME -cuda${cuda_major})
else()
  # The module of an earlier installation would still be loaded.
  install(CODE [[file(REMOVE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/lib/libstrait_cuda.so")]])
endif()

if(STRAIT_BUNDLE)
  include(${CMAKE_CURRENT_LIST_DIR}/bundle.cmake)
endif()

# The archive has the default component, and so leaves out `nvidia`.
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} strait Unspecified /)
set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
include(CPack)
