set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

function(zrun_add_example name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE zrun::zrun)
  zrun_set_compile_options(${name})
  zrun_optimize_lightly(${name})
endfunction()

zrun_add_example(own_model)
zrun_add_example(gspo)
