"""Pairing the tensors of two checkpoints by their values, where their names differ.

`checkpoints.pair_by_value` is the entry point. It runs these steps:

1. `search` suggests matches from each tensor's first few values, which `leading_values` indexes.
2. `corrections` overrules the matches that contradict the names, such as two swapped layers.
3. `patterns` generalises the matches to rules over layers, and holds every layer to them.
4. `tolerances` gives each quantised tensor the rounding error of its format.

The pairs are then compared in full, so a wrong guess here can fail a comparison, but not pass one.
"""
