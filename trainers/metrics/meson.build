metrics_sources = files('metrics.cpp', 'progress.cpp')
