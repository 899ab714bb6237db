set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated}/proto)
add_library(zrun_proto STATIC)
# As lite, the schemas stay out of protobuf's registry, which aborts a process that has two files of one name: from two
# of our libraries, or one of the host program's.
foreach(schema checkpoint control tensorboard upload_journal)
  add_custom_command(
    OUTPUT ${generated}/proto/${schema}.pb.cc ${generated}/proto/${schema}.pb.h
    COMMAND protobuf::protoc --proto_path=${PROJECT_SOURCE_DIR} --cpp_out=lite:${generated}
            ${CMAKE_CURRENT_SOURCE_DIR}/${schema}.proto
    DEPENDS ${schema}.proto)
  target_sources(zrun_proto PRIVATE ${generated}/proto/${schema}.pb.cc)
endforeach()

target_include_directories(zrun_proto SYSTEM PUBLIC ${generated})
target_link_libraries(zrun_proto PUBLIC protobuf::libprotobuf)
zrun_optimize_lightly(zrun_proto)
