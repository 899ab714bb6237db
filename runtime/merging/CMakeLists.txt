target_sources(zrun_runtime PRIVATE
  merge.cpp merge_plan.cpp merged_weights.cpp)
