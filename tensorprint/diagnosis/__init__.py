"""Find out why two tensors differ. `search.find_causes` is the entry point.

Each detector guesses a cause from a few mismatches and then verifies the guess on the others.
The result is data: `reports.causes` turns it into sentences.
"""
