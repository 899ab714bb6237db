target_sources(zrun_checkpoint PRIVATE
  legacy_format.cpp pickle_reader.cpp pickle_writer.cpp strided_reader.cpp torch_reader.cpp torch_writer.cpp
  zip_reader.cpp zip_writer.cpp)
target_link_libraries(zrun_checkpoint PRIVATE ZLIB::ZLIB)
