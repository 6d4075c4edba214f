strait_test(engine_test
  SOURCES engine_test.cc prefix_cache_test.cc scheduler_test.cc service_test.cc
    speculation_test.cc steering_test.cc simulated_engine.cc sizing_test.cc
    text_layer_test.cc traffic.cc
  LIBRARIES strait_engine strait_model strait_reference strait_test_support)
# It replaces operator new, which a sanitizer needs for itself.
if(NOT STRAIT_SANITIZE)
  target_sources(engine_test PRIVATE allocation_test.cc)
endif()

# Only the simulated device does work that is worth optimising.
target_compile_options(engine_test PRIVATE -O0)
set_source_files_properties(simulated_engine.cc PROPERTIES COMPILE_OPTIONS -O1)

add_executable(write_drafts write_drafts.cc)
target_link_libraries(write_drafts PRIVATE strait_engine)
target_compile_options(write_drafts PRIVATE -O0)
