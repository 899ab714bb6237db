zrun_add_folder(runtime
  SOURCES batch.cpp divergence.cpp job.cpp launched_rank.cpp replica.cpp run_ending.cpp step_plan.cpp trainer.cpp
          training_step.cpp
  USES core proto compute comm sharding model data checkpoint hub_upload
  PRIVATE Boost::headers yaml-cpp::yaml-cpp)
set(parts config hardware inputs library merging planning publishing reporting saving)
foreach(part IN LISTS parts)
  add_subdirectory(${part})
endforeach()
zrun_compile_in_groups(zrun_runtime FOLDERS . ${parts})
