target_sources(zrun_runtime PRIVATE
  disk_budget.cpp folder_save.cpp output_claim.cpp pruner.cpp resume.cpp saver.cpp shared_folder_check.cpp
  state_transfer.cpp verified_checkpoint.cpp)
