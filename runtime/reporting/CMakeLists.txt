target_sources(zrun_runtime PRIVATE
  profile.cpp reporter.cpp tensorboard.cpp training_log.cpp)
