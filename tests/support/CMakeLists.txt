add_library(strait_test_support STATIC fake_checkpoint.cc real_models.cc script.cc)
target_include_directories(strait_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(strait_test_support PUBLIC strait_plan)
