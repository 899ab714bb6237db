file(GLOB sources CONFIGURE_DEPENDS *.cpp)
zrun_add_folder(api
  SOURCES ${sources}
  USES core proto compute comm sharding model data checkpoint config session)
zrun_compile_in_groups(zrun_api FOLDERS .)
