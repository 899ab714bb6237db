target_sources(zrun_runtime PRIVATE
  base_model.cpp dataset_origin.cpp model_origin.cpp preview.cpp run_facts.cpp run_setup.cpp saved_templates.cpp
  saved_token_ids.cpp tokenizer_companions.cpp tuned_model.cpp weight_proof.cpp weight_source.cpp)
