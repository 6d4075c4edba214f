find_package(hwy REQUIRED)

strait_test(ops_test
  SOURCES cases.cc checked_run.cc compare.cc drafts_test.cc sampling_test.cc selection_test.cc
    shapes_test.cc steps_test.cc test_models.cc
  LIBRARIES strait_backend strait_model strait_reference strait_test_support hwy::hwy)

# These files only describe steps and models, and compile several times faster unoptimised.
set_source_files_properties(
  cases.cc drafts_test.cc sampling_test.cc shapes_test.cc steps_test.cc test_models.cc
  PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(selection_test.cc PROPERTIES COMPILE_OPTIONS -Og)
