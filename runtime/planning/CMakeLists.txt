target_sources(zrun_runtime PRIVATE
  capacity.cpp estimate.cpp evidence.cpp fitting.cpp host_memory.cpp plan.cpp probe.cpp probe_report.cpp
  run_shape.cpp)
