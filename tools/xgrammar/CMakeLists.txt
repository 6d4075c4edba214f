# Builds xgrammar's C++ library from the source package in -DSOURCE=. Its own build optimises every
# file at -O3 and again at each link, which takes several times as long.
cmake_minimum_required(VERSION 3.25)
project(xgrammar LANGUAGES CXX)

file(GLOB sources ${SOURCE}/cpp/*.cc ${SOURCE}/cpp/converter_ext/*.cc ${SOURCE}/cpp/support/*.cc)
# These run for each token of the vocabulary, or each state of a grammar. The others read a grammar
# once.
set(hot_sources ${sources})
list(FILTER hot_sources INCLUDE REGEX
  "/(earley_parser|fsm|grammar_compiler|grammar_functor|grammar_matcher|tokenizer_info)\\.cc$")
set_source_files_properties(${hot_sources} PROPERTIES COMPILE_OPTIONS -O1)
# These are small, and compile sooner as one.
set(small_sources ${sources})
list(FILTER small_sources INCLUDE REGEX
  "/(converter_ext/.*|config|grammar_builder|grammar_printer|regex_converter|suffix_automata|testing)\\.cc$")
set_source_files_properties(${small_sources} PROPERTIES UNITY_GROUP small)

# The linker keeps the first copy of an inline function, which should be an optimised one.
add_library(xgrammar STATIC ${hot_sources} ${sources})
set_target_properties(xgrammar PROPERTIES
  CXX_STANDARD 17 POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
# With XGRAMMAR_LOG_CUSTOMIZE, its errors and warnings go to Strait and not to standard error.
target_compile_definitions(xgrammar PRIVATE
  NDEBUG XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_include_directories(xgrammar PRIVATE
  ${SOURCE}/include ${SOURCE}/3rdparty/picojson ${SOURCE}/3rdparty/dlpack/include)

install(TARGETS xgrammar DESTINATION lib)
install(DIRECTORY ${SOURCE}/include/xgrammar ${SOURCE}/3rdparty/dlpack/include/dlpack
  DESTINATION include)
install(FILES ${SOURCE}/LICENSE ${SOURCE}/NOTICE DESTINATION licenses/xgrammar OPTIONAL)
