find_path(xgrammar_INCLUDE_DIR xgrammar/xgrammar.h REQUIRED)
find_library(xgrammar_LIBRARY xgrammar REQUIRED)
# Without this hook its warnings, which say that it ignores part of a schema, would go unseen.
file(STRINGS ${xgrammar_LIBRARY} log_hook REGEX LogMessageImpl LIMIT_COUNT 1)
if(NOT log_hook)
  message(FATAL_ERROR "${xgrammar_LIBRARY} must be compiled with -DXGRAMMAR_LOG_CUSTOMIZE=1")
endif()

# These write a grammar's text once.
set(cold_sources call_grammar.cc character_class.cc compiler.cc ebnf.cc factory.cc
  regex.cc schema_document.cc schema_rules.cc schema_simplifier.cc)
set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O0>)

add_library(strait_grammar STATIC ${cold_sources} reply_filter.cc time_limit.cc)
target_include_directories(strait_grammar SYSTEM PRIVATE ${xgrammar_INCLUDE_DIR})
target_link_libraries(strait_grammar PUBLIC strait_text PRIVATE ${xgrammar_LIBRARY} Threads::Threads)

# See time_limit.cc.
set(advance _ZN8xgrammar12EarleyParser7AdvanceEhb)
set_source_files_properties(time_limit.cc PROPERTIES COMPILE_DEFINITIONS XGRAMMAR_ADVANCE="${advance}")
target_link_options(strait_grammar INTERFACE LINKER:--wrap=${advance})
