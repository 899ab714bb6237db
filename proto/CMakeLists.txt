set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated}/proto)
add_custom_command(
  OUTPUT ${generated}/proto/checkpoint.pb.cc ${generated}/proto/checkpoint.pb.h
  COMMAND protobuf::protoc --proto_path=${PROJECT_SOURCE_DIR} --cpp_out=${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/checkpoint.proto
  DEPENDS checkpoint.proto)

add_library(zrun_proto STATIC ${generated}/proto/checkpoint.pb.cc)
target_include_directories(zrun_proto SYSTEM PUBLIC ${generated})
target_link_libraries(zrun_proto PUBLIC protobuf::libprotobuf)
