add_library(strait_engine STATIC
  admission.cc cache_accounts.cc drafting.cc engine.cc engine_thread.cc job.cc model_files.cc
  prefix_tree.cc prepared_query.cc prompt_lookup.cc reply.cc request_check.cc sampling_choice.cc
  save_points.cc saved_states.cc scheduler.cc service.cc sizing.cc steering.cc step_costs.cc
  text_model.cc)
target_link_libraries(strait_engine
  PUBLIC strait_backend strait_checkpoint strait_text PRIVATE strait_gguf strait_hub strait_model)

# These run once a request at most, so optimising them would only slow the first build.
set_source_files_properties(
  model_files.cc prepared_query.cc request_check.cc sampling_choice.cc sizing.cc text_model.cc
  PROPERTIES COMPILE_OPTIONS -O0)
# These do a little for each token.
set_source_files_properties(engine_thread.cc reply.cc service.cc PROPERTIES COMPILE_OPTIONS -O1)
