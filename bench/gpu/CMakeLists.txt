# The GPU kit's own program. Only './dev gpu-kit' installs it. test/gpu_doubles links its emulated twin.
add_library(time_fast_paths_main OBJECT time_fast_paths.cpp)
target_link_libraries(time_fast_paths_main PUBLIC zrun_compute)
target_precompile_headers(time_fast_paths_main REUSE_FROM zrun_common_headers)
zrun_set_compile_options(time_fast_paths_main)

add_executable(time_fast_paths)
target_link_libraries(time_fast_paths PRIVATE time_fast_paths_main)
install(TARGETS time_fast_paths RUNTIME DESTINATION bin COMPONENT gpu_kit EXCLUDE_FROM_ALL)
