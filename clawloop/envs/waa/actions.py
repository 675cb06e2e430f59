"""From the agent's reply to the Python statements that the VM runs.

Nothing that a model wrote becomes code: text is embedded by `repr`, numbers by `int`, keys from a list.
"""

import ast
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from clawloop.envs.remote.loop import InvalidAction

MAX_TEXT = 2000
MAX_SCROLL = 50
KEY_SECONDS = 0.02
EDGE = 5
"""The margin in pixels, since pyautogui treats a pointer in a corner as an emergency stop."""

HELP = """\
CLICK(x=0.35, y=0.42), DOUBLE_CLICK(x=…, y=…) or RIGHT_CLICK(x=…, y=…)
TYPE(text="hello\\n", x=…, y=…) clicks the target and types; without x and y it types where the focus is
KEY(key="ctrl+s") presses a key or a chord
SCROLL(direction="down", amount=3, x=…, y=…); amount, x and y may be left out
WAIT() lets the screen catch up
DONE() when the task is finished, or FAIL() if it cannot be done
x and y are fractions of the screen, from 0 (left, top) to 1 (right, bottom)."""

_CLICKS = {"click": "click", "double_click": "doubleClick", "right_click": "rightClick"}
_PARAMETERS = dict.fromkeys(_CLICKS, ("x", "y")) | {
    "type": ("text", "x", "y"),
    "key": ("key",),
    "scroll": ("direction", "amount", "x", "y"),
    "wait": (),
    "done": (),
    "fail": (),
}
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_CALL = re.compile(
    rf"""\b({"|".join(_PARAMETERS)})\(((?:{_QUOTED}|[^()"'])*+)\)""", re.IGNORECASE | re.DOTALL
)
_STRING = re.compile(f"r?(?:{_QUOTED})", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED_CRLF = re.compile(r"(\\\\)|\\r\\n")
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", '"': '"', "'": "'"}
_MAX_REPLY = 20_000

_KEYS = {
    *string.ascii_lowercase + string.digits + string.punctuation,
    *(f"f{n}" for n in range(1, 13)),
    *("enter", "tab", "space", "backspace", "delete", "insert", "esc", "home", "end", "pageup", "pagedown"),
    *("up", "down", "left", "right", "ctrl", "alt", "shift", "win", "apps", "capslock", "printscreen"),
}
_ALIASES = {"return": "enter", "escape": "esc", "del": "delete", "control": "ctrl", "menu": "apps"}
_ALIASES |= {"windows": "win", "super": "win", "meta": "win", "pgup": "pageup", "pgdn": "pagedown"}
_PRELUDE = ["import sys, time, pyautogui", "pyautogui.FAILSAFE = False"]


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Action:
    name: str
    arguments: dict[str, Any]


def read_action(reply: str) -> Action:
    """Return the one action of a reply: the first that opens a line, or else the last that it mentions."""
    calls = list(_CALL.finditer(reply := reply[-_MAX_REPLY:]))
    leading = (
        call
        for call in calls
        if re.fullmatch(r"\W*(action\W*)?", reply[: call.start()].rpartition("\n")[2], re.IGNORECASE)
    )
    if not (call := next(leading, calls[-1] if calls else None)):
        raise InvalidAction(f"No action was found. Reply with one of:\n{HELP}")
    name = call[1].lower()
    try:
        return Action(name, _arguments(call[2], _PARAMETERS[name]))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InvalidAction(f"The arguments of {name.upper()} cannot be read. Write:\n{HELP}") from None


def _arguments(source: str, names: tuple[str, ...]) -> dict[str, Any]:
    call = ast.parse(f"f({_STRING.sub(_as_literal, source)})", mode="eval").body
    if not isinstance(call, ast.Call) or len(call.args) > len(names):
        raise ValueError(source)
    nodes = dict(zip(names, call.args, strict=False)) | {str(each.arg): each.value for each in call.keywords}
    if not nodes.keys() <= {*names}:
        raise ValueError(source)
    return {name: ast.literal_eval(node) for name, node in nodes.items()}


def _as_literal(quoted: re.Match[str]) -> str:
    """Return a quoted string as a safe literal. An invalid escape marks a path with single backslashes."""
    text = quoted[0].removeprefix("r")[1:-1]
    if quoted[0].startswith("r"):
        return ascii(text)
    text = _ESCAPED_CRLF.sub(lambda pair: pair[1] or r"\n", text)
    if any(len(code) == 1 and code not in _ESCAPES for code in _ESCAPE.findall(text)):
        return ascii(re.sub(r"\\n\Z", "\n", text).replace('\\"', '"'))
    text = _ESCAPE.sub(lambda code: _ESCAPES.get(code[1]) or chr(int(code[1][1:], 16)), text)
    return ascii(text.encode("utf-16", "surrogatepass").decode("utf-16"))  # joins JSON's pairs for emoji


def statements(action: Action, screen: Size, shown: Size) -> str:
    """Return an action as Python for /execute_windows. `shown` is the size of the agent's screenshot."""
    arguments, lines = action.arguments, list(_PRELUDE)
    has_target = action.name in _CLICKS or not {"x", "y"}.isdisjoint(arguments)
    target = "{}, {}".format(*_point(arguments, screen, shown)) if has_target else None
    match action.name:
        case "type":
            lines += [f"pyautogui.click({target})", "time.sleep(0.2)"] if target else []
            lines += _typing(arguments.get("text"))
        case "key":
            lines.append(f"pyautogui.hotkey({', '.join(map(repr, _chord(arguments.get('key', 'enter'))))})")
        case "scroll":
            lines += [f"pyautogui.moveTo({target})"] if target else []
            # On Windows pyautogui counts in 120ths of a notch of the wheel.
            lines.append(f"pyautogui.scroll({_clicks(arguments)} * (120 if sys.platform == 'win32' else 1))")
        case _:
            lines.append(f"pyautogui.{_CLICKS[action.name]}({target})")
    return "\n".join(lines)


def _point(arguments: dict[str, Any], screen: Size, shown: Size) -> tuple[int, int]:
    """Return the target in screen pixels.

    x and y are fractions, or screenshot pixels if either is above 1.
    """
    x, y = arguments.get("x"), arguments.get("y")
    if not (isinstance(x, int | float) and isinstance(y, int | float)):
        raise InvalidAction("x and y must both be numbers.")
    width, height = (1, 1) if max(x, y) <= 1 else shown
    if not (0 <= x <= width and 0 <= y <= height):
        raise InvalidAction("That point is off the screen: x and y go from 0 to 1.")

    def pixel(fraction: float, side: int) -> int:
        return min(max(round(fraction * side), EDGE), side - 1 - EDGE)

    return pixel(x / width, screen.width), pixel(y / height, screen.height)


def _typing(text: object) -> Iterator[str]:
    if not isinstance(text, str) or not 0 < len(text) <= MAX_TEXT:
        raise InvalidAction(f"TYPE needs a text in quotes, of 1 to {MAX_TEXT} characters.")
    if re.search("[\0-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]", text):
        raise InvalidAction("The text holds a character that cannot be typed; use KEY for keys.")
    for piece in filter(None, re.split(r"([^\0-\x7f][^\n\t]*|<)", re.sub(r"\r\n?", "\n", text))):
        if not piece.isascii():  # pyautogui silently drops what is not on a US keyboard
            yield f"import pyperclip; pyperclip.copy({piece!a}); time.sleep(0.2)"
            yield "pyautogui.hotkey('ctrl', 'v'); time.sleep(0.2)"
        elif piece == "<":  # on X it comes out as ">"
            yield "pyautogui.hotkey('shift', ',') if sys.platform == 'linux' else pyautogui.write('<')"
        else:
            yield f"pyautogui.write({piece!r}, interval={KEY_SECONDS})"


def _chord(key: object) -> list[str]:
    names = [
        re.sub(r"^arrow|(?<=\w)[ _](?=\w)", "", name.strip().lower())
        for name in re.split(r"\+(?=.)", str(key))
    ]
    keys = [_ALIASES.get(name, name) for name in names]
    if unknown := [name for name in keys if name not in _KEYS]:
        raise InvalidAction(
            f"There is no key {unknown[0][:40]!r}. Write keys like enter, f5, a or ctrl+shift+t."
        )
    return keys


def _clicks(arguments: dict[str, Any]) -> int:
    direction, amount = str(arguments.get("direction", "down")).lower(), arguments.get("amount", 3)
    if direction not in ("up", "down") or not isinstance(amount, int) or not 0 < amount <= MAX_SCROLL:
        raise InvalidAction(
            f'SCROLL takes the direction "up" or "down", and an amount from 1 to {MAX_SCROLL}.'
        )
    return int(amount if direction == "up" else -amount)
