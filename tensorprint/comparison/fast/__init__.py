"""Shortcuts past the rule. Each may only settle what the rule itself would settle alike."""
