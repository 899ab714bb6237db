add_custom_target(programs)

function(zrun_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  zrun_set_compile_options(${name})
  zrun_reuse_protobuf_headers(${name})
  zrun_install(TARGETS ${name} RUNTIME DESTINATION bin)
  add_dependencies(programs ${name})
endfunction()

add_library(zrun_cli11 STATIC cli11.cpp)
target_link_libraries(zrun_cli11 PUBLIC CLI11::CLI11)
target_compile_options(zrun_cli11 PRIVATE -O1)
target_compile_definitions(zrun_cli11 PUBLIC CLI11_COMPILE)

zrun_add_folder(cli
  SOURCES command.cpp console.cpp interruption.cpp transfer_command.cpp
  USES core hub_upload
  PUBLIC zrun_cli11)
zrun_compile_in_groups(zrun_cli FOLDERS . EXCEPT cli11.cpp)

zrun_add_program(zupload SOURCES zupload_main.cpp LIBRARIES zrun_cli)
if(ZRUN_UPLOADER_ONLY)
  return()
endif()

# Every command of zrun that is not training, and zckpt's tools.
set(commands doctor inference merge plan preview probe track zckpt)
file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
zrun_add_folder(commands
  SOURCES ${sources}
  USES core proto compute comm sharding model data checkpoint hub_upload config session train cli)
zrun_compile_in_groups(zrun_commands FOLDERS ${commands})

# Objects of their own, because the tests link them with an emulated GPU too.
add_library(zrun_main OBJECT zrun_arguments.cpp zrun_main.cpp)
target_link_libraries(zrun_main PUBLIC zrun_commands)
zrun_reuse_protobuf_headers(zrun_main)
zrun_set_compile_options(zrun_main)
zrun_compile_in_groups(zrun_main FOLDERS . EXCEPT cli11.cpp)

zrun_add_program(zrun LIBRARIES zrun_main)
if(TARGET zrun_parquet)
  add_dependencies(programs zrun_parquet)
endif()
zrun_add_program(zckpt SOURCES zckpt_main.cpp LIBRARIES zrun_commands)
