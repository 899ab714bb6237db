zrun_add_folder(sharding
  SOURCES engine.cpp gradient_reducer.cpp layout.cpp optimizer.cpp schedule.cpp weight_store.cpp
  USES core comm compute)
