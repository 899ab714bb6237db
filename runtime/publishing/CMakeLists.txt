target_sources(zrun_runtime PRIVATE
  hub_budget.cpp hub_checkpoint.cpp latest_pointer.cpp loss_curve.cpp model_card.cpp published_files.cpp
  publisher.cpp run_record.cpp run_repository.cpp upload_queue.cpp)
