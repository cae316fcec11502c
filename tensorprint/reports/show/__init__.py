"""The text of `show`: one tensor, a tree or any object on one screen."""
