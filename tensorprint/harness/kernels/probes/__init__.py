"""One file for each question that is put to a failing kernel. Each states only what it has verified."""
