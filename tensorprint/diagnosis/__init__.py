"""Why two tensors differ. Each detector guesses from a few elements and verifies on the data."""
