file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
zrun_add_folder(session
  SOURCES ${sources}
  USES core proto compute comm sharding model data checkpoint hub_upload config
  PRIVATE Boost::headers)
zrun_compile_in_groups(zrun_session FOLDERS . checkpoints hardware inputs planning)
