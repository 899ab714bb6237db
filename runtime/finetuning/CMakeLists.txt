target_sources(zrun_runtime PRIVATE dataset_origin.cpp merge.cpp merged_weights.cpp 
  tokenizer_companions.cpp tuned_model.cpp)
