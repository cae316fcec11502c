"""The report of a comparison of two tensors or two trees."""
