"""The sentences and the JSON details of the causes that diagnosis finds."""
