target_sources(zrun_runtime PRIVATE
  merge.cpp merged_weights.cpp)
