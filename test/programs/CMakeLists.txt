# Every test_*.py below this folder runs, as the test AREA/NAME. The files of an area in peers/ run in one process, as the
# test peers/AREA, because importing PyTorch and transformers takes longer than many of their tests.

# The expected figures are those of the CPU, so the tests must not see a GPU.
set(cpu_environment ZRUN=$<TARGET_FILE:zrun> MPIRUN=${MPIEXEC_EXECUTABLE} CUDA_VISIBLE_DEVICES=
  PYTHONPATH=${PROJECT_BINARY_DIR}/python RENDER_TEMPLATE=$<TARGET_FILE:render_template>)
# Open MPI's patcher would overwrite ASan's memory hooks.
set(gpu_environment ZRUN=$<TARGET_FILE:emulated_zrun> MPIRUN=${MPIEXEC_EXECUTABLE} ZRUN_BUILD=${PROJECT_BINARY_DIR}
  OMPI_MCA_memory=^patcher)

file(GLOB_RECURSE paths CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
list(TRANSFORM paths REPLACE "^(peers/[^/]+)/.*" "\\1")
list(REMOVE_DUPLICATES paths)

# Leave out the areas that this build cannot run.
if(NOT ZRUN_WITH_MPI)
  list(FILTER paths INCLUDE REGEX "^upload/")
endif()
if(NOT ZRUN_WITH_PYTHON)
  list(FILTER paths EXCLUDE REGEX "^(library/|peers/pytorch$)")
endif()
if(NOT TARGET emulated_zrun)
  list(FILTER paths EXCLUDE REGEX "^gpu/")
endif()

foreach(path IN LISTS paths)
  set(label train)
  set(environment ${cpu_environment})
  if(path MATCHES "^(peers|download)/")
    set(label ${CMAKE_MATCH_1})
  elseif(path MATCHES "^(upload|publishing)/")
    set(label hub)
  elseif(path MATCHES "^gpu/")
    set(label cuda)
    set(environment ${gpu_environment})
  endif()
  string(REGEX REPLACE "test_([^/]*)\\.py$" "\\1" name ${path})
  zrun_add_test(${name} ${label} ${ZRUN_TEST_PYTHON} -m pytest ${CMAKE_CURRENT_SOURCE_DIR}/${path})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}")
  if(label STREQUAL download)
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in")
  endif()
endforeach()
