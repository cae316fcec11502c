"""One file for each cause. A detector takes the evidence, and gives one of three answers."""
