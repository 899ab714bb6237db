target_sources(zrun_runtime PRIVATE
  config_checks.cpp config_file.cpp config_keys.cpp config_value.cpp dataset_keys.cpp deepspeed_config.cpp
  deepspeed_section.cpp foreign_keys.cpp relaxed_json.cpp yaml_document.cpp)
