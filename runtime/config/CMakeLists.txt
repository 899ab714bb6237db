file(GLOB sources CONFIGURE_DEPENDS *.cpp)
zrun_add_folder(config
  SOURCES ${sources}
  USES core proto compute sharding data
  PRIVATE Boost::headers yaml-cpp::yaml-cpp)
zrun_compile_in_groups(zrun_config FOLDERS .)
