find_package(PkgConfig REQUIRED)
pkg_check_modules(unicode REQUIRED IMPORTED_TARGET libpcre2-8>=10.40 libutf8proc)

add_library(strait_text STATIC
  added_token_matcher.cc bpe.cc chat_template.cc detokenizer.cc json_file.cc marked_text.cc
  reasoning_splitter.cc split_pattern.cc stop_matcher.cc tokenizer.cc tokenizer_spec.cc unicode.cc
  jinja/evaluator.cc jinja/filters.cc jinja/functions.cc jinja/lexer.cc jinja/operators.cc
  jinja/parser.cc jinja/printing.cc jinja/strings.cc jinja/value.cc
)
target_link_libraries(strait_text PUBLIC strait_base nlohmann_json::nlohmann_json PRIVATE PkgConfig::unicode)
