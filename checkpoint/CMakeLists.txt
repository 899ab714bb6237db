zrun_add_folder(checkpoint
  SOURCES adapter_files.cpp bitsandbytes.cpp checkpoint_reader.cpp folder_writer.cpp listed_file.cpp manifest.cpp model_files.cpp
          model_weights.cpp output_folder.cpp output_model.cpp peft_config.cpp saved_state.cpp staged_folder.cpp
          name_pattern.cpp quantized_tensor.cpp
          resizing.cpp weight_digest.cpp weight_files.cpp
  USES core proto
  PRIVATE PkgConfig::pcre2)
add_subdirectory(deepspeed)
add_subdirectory(torch)
zrun_compile_in_groups(zrun_checkpoint FOLDERS . deepspeed torch)
