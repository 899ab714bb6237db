zrun_add_folder(core
  SOURCES control_groups.cpp file_lock.cpp file_operations.cpp file_system.cpp folder_claim.cpp hash.cpp json.cpp
          numbers.cpp parallel.cpp progress_display.cpp quantized_weights.cpp safetensors.cpp shared_library.cpp
          text.cpp text_file.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE OpenSSL::Crypto PkgConfig::utf8proc ${CMAKE_DL_LIBS})
target_compile_definitions(zrun_core PUBLIC ZRUN_VERSION="${PROJECT_VERSION}")
zrun_compile_in_groups(zrun_core FOLDERS .)
