zrun_add_folder(data
  SOURCES alpaca.cpp columns.cpp corpus.cpp dataset_report.cpp dataset_verdict.cpp packing.cpp
          plain_rows.cpp prompt_format.cpp readers.cpp sample_order.cpp source.cpp split.cpp text_stream.cpp token_cache.cpp
  USES core
  PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)
add_subdirectory(chat)
add_subdirectory(files)
add_subdirectory(jinja)
add_subdirectory(tokenizer)
zrun_compile_in_groups(zrun_data FOLDERS . chat files jinja tokenizer)
