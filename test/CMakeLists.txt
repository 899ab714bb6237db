find_package(Catch2 3 CONFIG REQUIRED)
set(ZRUN_TEST_PYTHON "" CACHE FILEPATH "A Python with pytest, PyTorch and transformers, for the tests of the programs")

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

zrun_share_headers(zrun_test_headers
  HEADERS random google/protobuf/message.h catch2/catch_test_macros.hpp catch2/generators/catch_generators.hpp
  LIBRARIES protobuf::libprotobuf Catch2::Catch2)

# Optimising the cases takes longer than running them.
target_compile_options(zrun_test_headers PRIVATE -O0)

# Test cases, for the programs that link them.
function(zrun_add_test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC zrun_api zrun_commands yaml-cpp::yaml-cpp Catch2::Catch2WithMain)
  target_compile_definitions(${name} PRIVATE ZRUN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_precompile_headers(${name} REUSE_FROM zrun_test_headers)
  target_compile_options(${name} PRIVATE -O0)
  zrun_set_compile_options(${name})
endfunction()

function(zrun_add_test name label)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 900)
endfunction()

# These run five times, on much data.
zrun_add_test_objects(kernel_cases unit/conformance_test.cpp unit/kernels_test.cpp)
target_compile_options(kernel_cases PRIVATE -O2)
set_target_properties(kernel_cases PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
zrun_compile_in_groups(kernel_cases FOLDERS unit)

zrun_add_test_objects(unit_cases
  unit/checkpoint_test.cpp unit/communicator_test.cpp unit/config_test.cpp unit/control_plane_test.cpp
  unit/core_test.cpp unit/data_test.cpp unit/deepspeed_files_test.cpp unit/engine_test.cpp unit/finetuning_test.cpp
  unit/claim_test.cpp unit/hub_budget_test.cpp unit/rendezvous_test.cpp unit/saving_test.cpp unit/sharding_test.cpp
  unit/int8_test.cpp unit/optimizer_test.cpp unit/model_test.cpp unit/planning_test.cpp unit/torch_files_test.cpp
  unit/stream_test.cpp unit/hub_api_test.cpp unit/journal_test.cpp unit/net_test.cpp unit/xet_test.cpp)
target_link_libraries(unit_cases PUBLIC Boost::headers hwy::hwy PkgConfig::lz4)
zrun_compile_in_groups(unit_cases FOLDERS unit)
add_executable(unit_tests)
target_link_libraries(unit_tests PRIVATE kernel_cases unit_cases)

foreach(part core streams kernels communicator control sharding engine rounding planning data checkpoint torch_files
             deepspeed_files saving model config net hub_api journal library xet)
  zrun_add_test(${part} unit unit_tests "[${part}]")
endforeach()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(instructions AVX2 SSE41)
    zrun_add_test(kernels_${instructions} unit unit_tests "[kernels]")
    set_tests_properties(kernels_${instructions} PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=${instructions})
  endforeach()
endif()

add_executable(render_template drivers/render_template.cpp)
target_link_libraries(render_template PRIVATE zrun_data)
target_precompile_headers(render_template REUSE_FROM zrun_common_headers)
zrun_set_compile_options(render_template)

add_executable(key_tables drivers/key_tables.cpp)
target_link_libraries(key_tables PRIVATE zrun_config)
target_compile_options(key_tables PRIVATE -O0)
zrun_set_compile_options(key_tables)
add_custom_target(update_key_tables COMMAND key_tables ${PROJECT_SOURCE_DIR}/docs/configuration.md)

zrun_add_test_objects(use_model_main drivers/use_model.cpp)
add_executable(use_model)
target_link_libraries(use_model PRIVATE use_model_main)

add_executable(upload_host drivers/upload_host.cpp)
target_link_libraries(upload_host PRIVATE zrun::hub nlohmann_json::nlohmann_json Threads::Threads)
target_compile_options(upload_host PRIVATE -O0)
zrun_set_compile_options(upload_host)

# Their figures are the CPU's, on a machine with a GPU too. Further names share the process, and so its imports.
function(zrun_add_program_test name label)
  set(files ${name} ${ARGN})
  list(TRANSFORM files REPLACE ".+" "${PROJECT_SOURCE_DIR}/test/programs/test_\\0.py")
  zrun_add_test(${name} ${label} ${ZRUN_TEST_PYTHON} -m pytest ${files})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
    "ZRUN=$<TARGET_FILE:zrun>;MPIRUN=${MPIEXEC_EXECUTABLE};CUDA_VISIBLE_DEVICES=;PYTHONPATH=${PROJECT_BINARY_DIR}/python;RENDER_TEMPLATE=$<TARGET_FILE:render_template>")
endfunction()

if(ZRUN_TEST_PYTHON)
  foreach(name official_client upload upload_choice upload_commit upload_faults upload_network upload_resume upload_api
               upload_parts upload_account upload_xet upload_self_test pull)
    zrun_add_program_test(${name} hub)
  endforeach()
endif()

if(ZRUN_NCCL_FOUND)
  add_subdirectory(gpu_doubles)
endif()

if(NOT ZRUN_WITH_MPI)
  return()
endif()

foreach(ranks 1 2 5)
  zrun_add_test(mpi_on_${ranks}_ranks mpi
    ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:unit_tests> "[mpi]")
endforeach()

add_executable(mpi_host drivers/mpi_host.cpp)
target_link_libraries(mpi_host PRIVATE zrun_api MPI::MPI_CXX)
zrun_set_compile_options(mpi_host)
target_compile_options(mpi_host PRIVATE -O0)

if(ZRUN_TEST_PYTHON AND ZRUN_WITH_PYTHON)
  zrun_add_program_test(embedding train)
  zrun_add_program_test(zero_adamw peers zero_adamw_ranks zero_adamw_checkpoints)
endif()

if(ZRUN_TEST_PYTHON)
  foreach(name golden same_bits resume bad_input bf16_state output memory survival dead_ranks zckpt deepspeed_config
               plan probe less_memory metrics lora merge slurm_script manual turns
               identity own_files divergence stopping shared_mounts command_line key_table)
    zrun_add_program_test(${name} train)
  endforeach()
  zrun_add_program_test(transformers peers peft nemotron templates tokenizer gspo)
  zrun_add_program_test(chat peers chat_dialects chat_properties chat_resume datasets data_files)
  zrun_add_program_test(saved_tokenizer peers model_files yaml)
  zrun_add_program_test(deepspeed peers)
  zrun_add_program_test(installation train)
  zrun_add_program_test(hub_model hub)
  zrun_add_program_test(publishing hub)
  zrun_add_program_test(publishing_runs hub)
  zrun_add_program_test(smollm2 download)
  set_tests_properties(smollm2 PROPERTIES SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in")
endif()
