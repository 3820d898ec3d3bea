io_sources = files('atomic_file.cpp', 'json.cpp', 'mapped_file.cpp', 'safetensors_reader.cpp', 'safetensors_writer.cpp')
