zrun_add_folder(checkpoint
  SOURCES adapter_files.cpp checkpoint_reader.cpp folder_writer.cpp listed_file.cpp manifest.cpp model_files.cpp
          output_folder.cpp output_model.cpp saved_state.cpp state_copy.cpp weight_digest.cpp weight_files.cpp
  USES core proto)
add_subdirectory(deepspeed)
add_subdirectory(tools)
zrun_compile_in_groups(zrun_checkpoint FOLDERS . deepspeed)
