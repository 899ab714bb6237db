target_sources(zrun_data PRIVATE
  chat_json.cpp chat_template.cpp content_parts.cpp conversation.cpp encoder.cpp message.cpp
  message_fitting.cpp named_templates.cpp omissions.cpp rendered_chat.cpp templates.cpp token_offsets.cpp tool_calls.cpp
  turn_finder.cpp turn_labels.cpp)
