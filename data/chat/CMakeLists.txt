target_sources(zrun_data PRIVATE conversation.cpp encoder.cpp templates.cpp)
