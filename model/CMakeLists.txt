zrun_add_folder(model
  SOURCES activations.cpp decoder.cpp hf_config.cpp initial_weights.cpp layer.cpp micro_batch.cpp parameters.cpp
          rope.cpp
  USES core compute sharding)
