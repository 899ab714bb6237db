target_sources(zrun_runtime PRIVATE arguments.cpp checkpoints.cpp job.cpp optimizer.cpp)
