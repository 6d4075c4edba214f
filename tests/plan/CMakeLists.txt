strait_test(plan_test
  SOURCES buffers_test.cc draft_head_test.cc flash_next_test.cc formats_ledger_test.cc
    ledger_test.cc real_models_test.cc recorder_test.cc step_test.cc weight_test.cc
  LIBRARIES strait_model strait_test_support)
target_compile_definitions(plan_test PRIVATE STRAIT_SHARED_DIR="${PROJECT_SOURCE_DIR}/../shared")

# A program of its own, since it replaces operator new and measures the whole process.
# A sanitizer does the first too, and spoils the second.
if(NOT STRAIT_SANITIZE)
  strait_test(memory_test SOURCES memory_test.cc
    LIBRARIES strait_backend strait_model strait_test_support)
  target_compile_options(memory_test PRIVATE -O0)
endif()

# Optimising these would take longer than running them.
target_compile_options(plan_test PRIVATE -O0)
