"""One file per format. Each `read(path)` reads headers only, and returns lazy sources."""
