# Of the copies of a template or inline function, the linker keeps the first for the whole program.
# Much of Strait is compiled with little optimisation to shorten the build, so the objects with the
# most go first. Include this after the sources have been joined.

# The static libraries of this project that `target` links, directly or not, join the list `found`.
function(collect_own_libraries target found)
  get_property(direct TARGET ${target} PROPERTY LINK_LIBRARIES)
  list(FILTER direct INCLUDE REGEX "^strait_")
  foreach(library IN LISTS direct)
    get_target_property(type ${library} TYPE)
    if(type STREQUAL STATIC_LIBRARY AND NOT library IN_LIST ${found})
      list(APPEND ${found} ${library})
      collect_own_libraries(${library} ${found})
    endif()
  endforeach()
  return(PROPAGATE ${found})
endfunction()

function(link_optimised_first target)
  collect_own_libraries(${target} libraries)
  foreach(library IN LISTS libraries)
    get_property(sources TARGET ${library} PROPERTY SOURCES)
    get_property(folder TARGET ${library} PROPERTY SOURCE_DIR)
    get_property(shared_options TARGET ${library} PROPERTY COMPILE_OPTIONS)
    list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/]")
    foreach(source IN LISTS sources)
      get_property(joined SOURCE ${source} TARGET_DIRECTORY ${library} PROPERTY HEADER_FILE_ONLY)
      get_property(options SOURCE ${source} TARGET_DIRECTORY ${library} PROPERTY COMPILE_OPTIONS)
      # The kernels' copies could use instructions that other code must run without.
      if(joined OR options MATCHES "-march=")
        continue()
      endif()
      string(REGEX MATCH ".*-O(.)" _ "-O2 ${shared_options} ${options}")
      set(level ${CMAKE_MATCH_1})
      cmake_path(GET source FILENAME name)
      list(APPEND objects_${level} "$<FILTER:$<TARGET_OBJECTS:${library}>,INCLUDE,/${name}.o$>")
    endforeach()
  endforeach()
  # Options come before the target's own objects.
  target_link_options(${target} PRIVATE ${objects_3} ${objects_2} ${objects_1} ${objects_g})
endfunction()

foreach(target strait libstrait)
  if(TARGET ${target})
    link_optimised_first(${target})
  endif()
endforeach()
