# Installs what the build environment gave Strait and the system may lack, into lib/strait.

# set_search_path(TARGET FOLDER PATH). conda-forge's g++ adds its own folder to any path that CMake
# sets, so the installed file gets its path a second time.
function(set_search_path target folder path)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH ${path})
  install(CODE "file(RPATH_SET NEW_RPATH [[${path}]]
    FILE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${folder}/$<TARGET_FILE_NAME:${target}>\")")
endfunction()

set_search_path(strait bin $ORIGIN/../lib/strait)
if(TARGET libstrait)
  set_search_path(libstrait lib $ORIGIN/strait)
endif()

if(TARGET strait_cuda)
  get_directory_property(cublas DIRECTORY src/backend/cuda DEFINITION CUDA_cublasLt_LIBRARY)
  file(REAL_PATH ${cublas} cublas)
  cmake_path(GET cublas PARENT_PATH toolkit)
  set(module_path $ORIGIN/strait:/usr/local/cuda/lib64)
  cmake_path(IS_PREFIX PROJECT_SOURCE_DIR ${toolkit} in_checkout)
  if(toolkit MATCHES "^/(usr|opt)/" AND NOT in_checkout)
    string(APPEND module_path :${toolkit})
  else()
    # A toolkit that is not the system's may go away with the checkout.
    install(FILES ${cublas} DESTINATION lib/strait RENAME libcublasLt.so.${cuda_major}
      COMPONENT nvidia)
  endif()
  set_search_path(strait_cuda lib ${module_path})
endif()

# The program needs every library that libstrait and the module do, but for NVIDIA's.
install(CODE "set(program [[$<TARGET_FILE:strait>]])
  set(strip [[${CMAKE_STRIP}]])
  set(CMAKE_OBJDUMP [[${CMAKE_OBJDUMP}]])")
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/copy_dependencies.cmake)

# conda-forge's ncurses names the folders of its terminals differently, and so cannot read the
# system's. cli/line_reader.cc points it here.
cmake_path(GET libedit_LIBDIR PARENT_PATH environment)
if(EXISTS ${environment}/conda-meta)
  install(DIRECTORY ${environment}/share/terminfo DESTINATION lib/strait MESSAGE_NEVER)

  install(DIRECTORY ${environment}/share/licenses/libstdc++ ${xgrammar_INCLUDE_DIR}/../licenses/
    DESTINATION share/doc/strait/licenses OPTIONAL)
  foreach(package cli11 cpp-httplib fmt indicators libboost-headers libedit libhwy libutf8proc
      ncurses nlohmann_json openssl pcre2 prometheus-cpp yaml-cpp zstd)
    file(GLOB record ${environment}/conda-meta/${package}-[0-9]*.json)
    file(READ ${record} record)
    string(JSON unpacked ERROR_VARIABLE unknown GET "${record}" extracted_package_dir)
    if(EXISTS ${unpacked}/info/licenses)
      install(DIRECTORY ${unpacked}/info/licenses/ DESTINATION share/doc/strait/licenses/${package}
        OPTIONAL MESSAGE_NEVER)
    else()
      install(CODE "message(NOTICE \"The package cache holds no licence of ${package} to copy\")")
    endif()
  endforeach()
endif()
