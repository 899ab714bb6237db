zrun_add_folder(model
  SOURCES activations.cpp decoder.cpp flops.cpp hf_config.cpp initial_weights.cpp input_offload.cpp layer.cpp
          lora.cpp micro_batch.cpp modules.cpp parameters.cpp rope.cpp sampler.cpp
  USES core compute sharding)
zrun_compile_in_groups(zrun_model FOLDERS .)
