set(ZRUN_WITH_PARQUET AUTO CACHE STRING
  "Read Parquet, Arrow, CSV and compressed datasets: ON, OFF, or AUTO for whether Apache Arrow is found")
if(ZRUN_WITH_PARQUET STREQUAL AUTO)
  find_package(Parquet CONFIG QUIET)
elseif(ZRUN_WITH_PARQUET)
  find_package(Parquet CONFIG REQUIRED)
endif()
if(NOT Parquet_FOUND OR Parquet_VERSION VERSION_LESS 21)
  message(STATUS "No Apache Arrow 21 or later: building without Parquet, Arrow, CSV and compressed datasets")
  return()
endif()

zrun_add_module(parquet columnar_rows.cpp json_writer.cpp module.cpp)
target_link_libraries(zrun_parquet PRIVATE Parquet::parquet_shared)
zrun_optimize_lightly(zrun_parquet)
zrun_compile_in_groups(zrun_parquet FOLDERS .)

target_compile_definitions(zrun_data PRIVATE ZRUN_PARQUET_FILE="$<TARGET_FILE:zrun_parquet>")
