target_sources(zrun_data PRIVATE row_stream.cpp)
add_subdirectory(parquet)
