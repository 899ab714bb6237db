zrun_add_folder(sharding
  SOURCES engine.cpp gradient_reducer.cpp host_chain.cpp host_gather.cpp layout.cpp optimizer.cpp schedule.cpp
          state_store.cpp traffic.cpp weight_store.cpp
  USES core comm compute)
zrun_compile_in_groups(zrun_sharding FOLDERS .)
