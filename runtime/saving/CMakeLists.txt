target_sources(zrun_runtime PRIVATE
  disk_budget.cpp folder_save.cpp output_claim.cpp pruner.cpp resume.cpp saver.cpp state_transfer.cpp
  verified_checkpoint.cpp)
