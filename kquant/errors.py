"""The error that users see."""

_PREAMBLES = ("Exception encountered", "Graph execution error", "Detected at", "<stack", 'File "')
"""How the lines begin that Keras and TensorFlow put above the cause."""


class KQuantError(Exception):
    """Base of every error that a user can cause. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """A library's error in few enough words to quote inside one of ours."""
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    lines = [line.strip() for line in text.splitlines()]
    causes = [line for line in lines if line and not line.startswith(_PREAMBLES)]
    return causes[0].split(". ")[0].rstrip(".")[:200] if causes else type(error).__name__
