find_package(PkgConfig REQUIRED)
pkg_check_modules(unicode REQUIRED IMPORTED_TARGET libpcre2-8>=10.40 libutf8proc)

set(hot_sources
  added_token_matcher.cc ascii_split.cc bpe.cc detokenizer.cc json_file.cc marked_text.cc
  reasoning_splitter.cc split_pattern.cc stop_matcher.cc tokenizer.cc unicode.cc
  calls/json_stream.cc jinja/evaluator.cc jinja/filters.cc jinja/from_json.cc jinja/operators.cc
  jinja/value.cc jinja/work.cc)
# These take little of a request's time and much of the build's, so they are optimised less.
set(cold_sources
  chat_encoder.cc chat_template.cc reply_parser.cc tokenizer_spec.cc
  calls/argument_writer.cc calls/call_scanner.cc calls/signatures.cc
  chat/fork_points.cc chat/messages.cc chat/template_traits.cc chat/variables.cc
  jinja/functions.cc jinja/lexer.cc jinja/parser.cc jinja/printing.cc jinja/strings.cc)
set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Og>)

add_library(strait_text STATIC ${hot_sources} ${cold_sources})
target_link_libraries(strait_text
  PUBLIC strait_base nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::unicode)

if(STRAIT_SERVER)
  add_subdirectory(grammar)
endif()
