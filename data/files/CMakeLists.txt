target_sources(zrun_data PRIVATE arrow_module.cpp contents.cpp csv_rows.cpp file_name.cpp folder.cpp
                                 json_rows.cpp row_stream.cpp saved_dataset.cpp)
add_subdirectory(parquet)
