# These run for every token, or over every element of a list of tokens.
set(hot_sources
  choices_writer.cc field.cc json_writer.cc logprobs.cc openai_writers.cc transcript.cc)
# These run once a request, so optimising them more would only slow the build.
set(cold_sources
  chat_messages.cc common_fields.cc completions.cc openai_error.cc openai_routes.cc stamps.cc)
# Anthropic's Messages and OpenAI's Responses.
list(APPEND hot_sources anthropic_writer.cc responses_writer.cc)
list(APPEND cold_sources anthropic.cc history.cc responses.cc responses_tools.cc)
set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Og>)

add_library(strait_api STATIC ${hot_sources} ${cold_sources})
target_link_libraries(strait_api PUBLIC strait_engine)
