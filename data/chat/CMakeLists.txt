target_sources(zrun_data PRIVATE
  chat_model.cpp chat_template.cpp conversation.cpp encoder.cpp losses.cpp message.cpp message_fitting.cpp
  rendered_chat.cpp templates.cpp token_offsets.cpp turn_finder.cpp turn_labels.cpp)
