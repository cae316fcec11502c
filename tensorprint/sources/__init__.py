"""One way to read a tensor, whichever framework or file it lives in."""
