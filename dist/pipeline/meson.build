pipeline_sources = files('partition.cpp', 'schedule.cpp', 'simulator.cpp')
