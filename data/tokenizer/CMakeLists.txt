target_sources(zrun_data PRIVATE
  added_tokens.cpp byte_pair_encoder.cpp normalizer.cpp pre_tokenizer.cpp regex.cpp tokenizer.cpp tokenizer_config.cpp
  tokenizer_definition.cpp tokenizer_folder.cpp tokenizer_json.cpp
  detokenizer.cpp)
