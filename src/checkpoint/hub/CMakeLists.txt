find_package(httplib REQUIRED COMPONENTS OpenSSL)
find_package(OpenSSL REQUIRED)
find_package(indicators REQUIRED)

add_library(strait_hub STATIC
  cache.cc documents.cc download.cc file.cc gguf_choice.cc http.cc hub.cc names.cc partial_blob.cc
  preview.cc progress.cc remote.cc settings.cc url.cc)
target_link_libraries(strait_hub
  PUBLIC strait_base
  PRIVATE httplib::httplib OpenSSL::Crypto indicators::indicators nlohmann_json::nlohmann_json)

# A download waits on the network and on OpenSSL, so optimising this code would only slow the
# first build. The exception reads the index, which can list 100,000 tensors, at every start.
target_compile_options(strait_hub PRIVATE -O0)
set_source_files_properties(documents.cc PROPERTIES COMPILE_OPTIONS -O1)
