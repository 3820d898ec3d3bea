hf_sources = files('config.cpp', 'config_reader.cpp', 'export.cpp', 'load.cpp', 'moe_families.cpp', 'rope.cpp')
