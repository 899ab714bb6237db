zrun_add_folder(runtime
  SOURCES base_model.cpp batch.cpp collective_check.cpp config_checks.cpp config_file.cpp config_keys.cpp
          config_value.cpp dataset_keys.cpp disk_budget.cpp doctor.cpp examination.cpp folder_save.cpp
          foreign_keys.cpp hardware.cpp host_cores.cpp job.cpp kernel_check.cpp lone_failure.cpp model_origin.cpp
          output_claim.cpp preview.cpp profile.cpp pruner.cpp replica.cpp reporter.cpp resume.cpp run_facts.cpp
          run_setup.cpp saver.cpp state_transfer.cpp step_plan.cpp tensorboard.cpp trainer.cpp training_log.cpp
          training_step.cpp verified_checkpoint.cpp
  USES core proto compute comm sharding model data checkpoint hub_upload
  PRIVATE Boost::headers yaml-cpp::yaml-cpp)
add_subdirectory(deepspeed_config)
add_subdirectory(finetuning)
add_subdirectory(library)
add_subdirectory(planning)
add_subdirectory(publishing)
zrun_compile_in_groups(zrun_runtime FOLDERS . deepspeed_config finetuning library planning publishing)
