zrun_add_folder(xet
  SOURCES blake3.cpp byte_groups.cpp chunker.cpp crc64.cpp hashes.cpp shard.cpp xorb.cpp
  USES core
  PRIVATE Boost::headers hwy::hwy PkgConfig::lz4)
target_compile_definitions(zrun_xet PRIVATE ${zrun_simd_definitions})
zrun_compile_in_groups(zrun_xet FOLDERS . EXCEPT blake3.cpp byte_groups.cpp crc64.cpp)
