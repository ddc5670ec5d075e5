"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """One line that cannot steer a terminal, and that UTF-8 can encode: other characters become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)
