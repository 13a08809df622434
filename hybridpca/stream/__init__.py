"""The streamz nodes, and the jobs that wire sources, workers and sinks."""
