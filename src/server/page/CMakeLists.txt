set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  index.html style.css markdown.js chat.js)
file(READ index.html markup)
file(READ style.css style)
file(READ markdown.js markdown)
file(READ chat.js chat)
configure_file(sources.inc.in page_sources.inc @ONLY)

add_library(strait_page STATIC chat_page.cc)
target_link_libraries(strait_page PRIVATE strait_base OpenSSL::Crypto)
target_include_directories(strait_page SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(strait_page PRIVATE -O0)
