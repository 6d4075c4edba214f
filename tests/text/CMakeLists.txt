strait_test(streaming_test SOURCES streaming_test.cc LIBRARIES strait_text)

add_executable(text_driver text_driver.cc)
target_link_libraries(text_driver PRIVATE strait_gguf strait_text)
# The test programs gain nothing from optimisation, and build sooner without it.
target_compile_options(streaming_test PRIVATE -O0)
target_compile_options(text_driver PRIVATE -O0)
