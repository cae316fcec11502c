"""The data behind the HTML page and the notebook view."""
