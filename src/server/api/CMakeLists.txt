# These run for every token, or over every element of a list of tokens.
set(hot_sources field.cc json_writer.cc transcript.cc)
# These run once a request, so optimising them more would only slow the build.
set(cold_sources common_fields.cc openai_error.cc stamps.cc)
set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Og>)

add_library(strait_api STATIC ${hot_sources} ${cold_sources})
target_link_libraries(strait_api PUBLIC strait_engine)
