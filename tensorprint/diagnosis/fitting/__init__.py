"""Models that several detectors fit to the mismatches: lines, index maps, places and noise."""
