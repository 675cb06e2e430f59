r"""Fixing the single backslashes that models write in JSON strings, as in LaTeX, paths and patterns.

`\sqrt` is then invalid, and `\times` is read as a tab and "imes". json-repair fixes only the first kind.
"""

import re

_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_WORD = re.compile(r'(?:\\.|[^\s"\\])+', re.DOTALL)
_COMMAND = re.compile(
    r"""\\(?:
        n(?:eqq?|abla|ot|otin|ewline|ewcommand|[lg]eq|gtr|subseteq|onumber|oindent|olimits|orm|atural|[ew]arrow)
        |t(?:imes|ext(?:[a-z]*(?=\{)|style|backslash|bf|it|rm|tt)|heta|au|anh|frac|binom|ilde|riangle[a-z]*
            |herefore|hinspace|ag|iny)
    )(?![a-zA-Z])|\\r[a-zA-Z]""",
    re.VERBOSE,
)
"""LaTeX commands that start like a whitespace escape, and whose remainder is not a word."""
_SHORT, _LONG = r"\\(?:n(?:[eiu]|eg|[lg]e)|t(?:op?|an|ext))", r"\\n(?:mid|less|exists|sim|cong|parallel)"
_OPERAND = r"(?:[a-zA-Z](?![\w'’-])|[\d\\(-])"
_COMMAND_IN_MATHS = re.compile(
    rf"""(?:{_SHORT}|{_LONG})(?:[{{}}_^$]|\\[^nrt"])
    |(?<=[$^_])(?:{_SHORT}|{_LONG})(?![a-zA-Z.'’-])
    |(?<=[\w,=}}][ ]){_SHORT}(?![a-zA-Z)]|[.'’-][a-zA-Z])
    |(?<=\b[a-z\d]){_SHORT}(?:\d|[ ]{_OPERAND})
    |(?<=\b\w[ ]){_LONG}[ ]{_OPERAND}""",
    re.VERBOSE,
)
r"""Commands whose remainder could be a word, as in `\ne-mail`, matched only inside a formula."""
_PATH = re.compile(r"\b[C-PR-Z]:(?:\\[\w$%-]+(?:\.\w+| [A-Z(][\w()]*)*)+")
_SIGN_OF_PATH = re.compile(r"\\[^nrt]|(?<!\\n)\\[rt][a-z]|\.[a-z]{2,4}$")
r"""Evidence that a match is a path, and not a label and a line break as in `Option C:\nyes`."""
_SIGN_OF_PATTERN = re.compile(r"\\[dswDSW](?![a-zA-Z]{2})|\[\^[^\]]*\\[nrt]|\[\\[nrt][\\\]]")


def fix_backslashes(text: str) -> str:
    """Return `text` with each backslash doubled that was not meant as a JSON escape."""
    escapes = set(_ESCAPE.findall(text))
    if "\\" in escapes and all(len(escape) > 1 or escape in '\\"/nrt' for escape in escapes):
        return text  # its author knows to double them
    return _WORD.sub(_fix_word, _PATH.sub(_fix_path, text))


def _fix_path(path: re.Match[str]) -> str:
    return path[0].replace("\\", "\\\\") if _SIGN_OF_PATH.search(path[0]) else path[0]


def _fix_word(match: re.Match[str]) -> str:
    word = match[0]
    is_pattern = _SIGN_OF_PATTERN.search(word.replace("\\\\", ""))

    def fix(escape: re.Match[str]) -> str:
        if escape[1] == "'":
            return "'"
        if escape[1] in "nrt":
            starts_sentence = word[escape.end() : escape.end() + 1].isupper()
            place = match.string, match.start() + escape.start()
            is_command = _COMMAND.match(*place) or _COMMAND_IN_MATHS.match(*place)
            is_meant = not (is_command or (is_pattern and not starts_sentence))
        else:  # nobody means a backspace or a form feed
            is_meant = len(escape[1]) > 1 or escape[1] in '\\"/'
        return escape[0] if is_meant else f"\\{escape[0]}"

    return _ESCAPE.sub(fix, word)
