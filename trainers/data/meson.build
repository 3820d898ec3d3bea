data_sources = files('dataset.cpp', 'files.cpp', 'permutation.cpp', 'samples.cpp', 'token_stream.cpp')
