target_sources(zrun_runtime PRIVATE
  collective_check.cpp doctor.cpp examination.cpp hardware.cpp host_cores.cpp kernel_check.cpp warm_up.cpp)
