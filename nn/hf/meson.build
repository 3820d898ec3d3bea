hf_sources = files('config.cpp', 'config_reader.cpp', 'export.cpp', 'load.cpp', 'rope.cpp')
