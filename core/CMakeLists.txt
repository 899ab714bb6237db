zrun_add_folder(core
  SOURCES file_lock.cpp file_system.cpp hash.cpp json.cpp numbers.cpp progress_display.cpp safetensors.cpp
          text.cpp text_file.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE OpenSSL::Crypto PkgConfig::utf8proc)
target_compile_definitions(zrun_core PUBLIC ZRUN_VERSION="${PROJECT_VERSION}")
