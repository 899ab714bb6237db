zrun_add_folder(data
  SOURCES added_tokens.cpp byte_pair_encoder.cpp corpus.cpp normalizer.cpp packing.cpp plain_rows.cpp pre_tokenizer.cpp readers.cpp
          regex.cpp row_stream.cpp sample_order.cpp source.cpp split.cpp text_stream.cpp token_cache.cpp tokenizer.cpp
          tokenizer_pool.cpp
  USES core
  PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)
add_subdirectory(chat)
add_subdirectory(jinja)
add_subdirectory(parquet)
zrun_compile_in_groups(zrun_data FOLDERS . chat jinja)
