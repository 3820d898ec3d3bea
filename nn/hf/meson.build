hf_sources = files('config.cpp', 'config_reader.cpp', 'rope.cpp')
