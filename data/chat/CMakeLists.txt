target_sources(zrun_data PRIVATE content_finder.cpp conversation.cpp encoder.cpp templates.cpp)
