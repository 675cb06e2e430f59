"""Small pieces of English."""


def counted(count: int, noun: str) -> str:
    """Like "1 task" and "1,200 tasks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
