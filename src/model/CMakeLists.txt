add_library(strait_model STATIC
  attention.cc feed_forward.cc gdn.cc hyper_connection.cc model.cc mtp.cc ngram_table.cc ple.cc
  qsa.cc rotary.cc tensor_catalog.cc weights.cc)
target_link_libraries(strait_model PUBLIC strait_checkpoint strait_plan)

# This code runs once, at load, so more optimising would only slow the first build.
target_compile_options(strait_model PRIVATE -O1)
