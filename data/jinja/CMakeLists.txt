target_sources(zrun_data PRIVATE
  builtins.cpp filters.cpp interpreter.cpp lexer.cpp methods.cpp operators.cpp parser.cpp printing.cpp
  python_text.cpp scopes.cpp template.cpp trace.cpp value.cpp)
