target_sources(zrun_runtime PRIVATE arguments.cpp checkpoints.cpp job.cpp log_probs.cpp model.cpp
  model_arguments.cpp optimizer.cpp sampling.cpp shared_lists.cpp)
