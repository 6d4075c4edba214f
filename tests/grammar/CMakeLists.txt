strait_test(grammar_test SOURCES grammar_test.cc LIBRARIES strait_grammar)
target_compile_options(grammar_test PRIVATE -O0)
