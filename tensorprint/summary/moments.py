"""OLD NAME"""


def effort_to_show(digits: int) -> None:
    return None
