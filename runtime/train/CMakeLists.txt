file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
zrun_add_folder(train
  SOURCES ${sources}
  USES core proto compute comm sharding model data checkpoint hub_upload config session
  PRIVATE Boost::headers)
zrun_compile_in_groups(zrun_train FOLDERS . publishing reporting setup)
