zrun_add_folder(model
  SOURCES activations.cpp decoder.cpp hf_config.cpp layer_context.cpp linear_group.cpp lora.cpp modules.cpp
          parameters.cpp rope.cpp sampler.cpp
          blocks/attention.cpp blocks/gated_mlp.cpp blocks/linear.cpp blocks/residual.cpp
          families/llama.cpp families/mistral.cpp families/nemotron_nas.cpp families/olmo2.cpp families/qwen2.cpp
          families/qwen3.cpp
  USES core compute sharding)
zrun_compile_in_groups(zrun_model FOLDERS . blocks families)
