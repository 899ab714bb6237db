target_sources(zrun_checkpoint PRIVATE
  export_layout.cpp export_pickles.cpp model_states.cpp optimizer_states.cpp state_index.cpp state_reader.cpp
  state_writer.cpp step_folder.cpp)
