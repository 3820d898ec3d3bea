io_sources = files('mapped_file.cpp')
