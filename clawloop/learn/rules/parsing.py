"""Reading edits out of a reflector's reply, as JSON, a list or a sentence."""

import re
from typing import Any

from clawloop.core.escapes import fix_backslashes
from clawloop.core.messages import json_values, storable
from clawloop.learn.rules.edits import Edit, gist

MAX_PLAIN_RULE_CHARS = 400

_OPS = {"add": "add", "revise": "revise", "update": "revise", "remove": "remove", "delete": "remove"}
_OPS |= {"replace": "revise"}  # unless it quotes a passage
_LOOKS_LIKE_EDITS = re.compile(r"""["']?\b(edits|op)["']?\s*:\s*["'\[]|^\s*(```\w*\s*)?(\{|\[\s*["{])""")
_LIST_ITEM = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+(.+)$", re.MULTILINE)
_ID = re.compile(r"^\[r\d+\]\s*")
_UNDER_A_LABEL = re.compile(r"^\[\w+\]\s+(.+)$", re.MULTILINE)
_HINT = re.compile(r"\((?:\w+ ){0,2}failures?:? \d[\d, and]{0,60}\)", re.IGNORECASE)
_LABEL = re.compile(r"^(?:new )?rule(?: \d+)?\s*:\s*", re.IGNORECASE)
_LABELLED = re.compile(r"^(?:#+ )?\**(?:new )?rule(?: \d+)?\**:\** *(\S.*)$", re.IGNORECASE | re.MULTILINE)
_DECLINES = re.compile(
    r"^(none\W*$|n/a|nothing to|no (further |new |more )?(edit|change|rule|improvement)s?\b|"
    r"(i.m |i am )?sorry|i (cannot|can.t|have no|don.t|do not))",
    re.IGNORECASE,
)
_REFUSES = re.compile(
    r"((i.m |i am )?sorry|unfortunately|i apologi[sz]e)?\W*(but )?"
    r"i(.m| am)? (cannot|can.t|won.t|(un|not )able to) (help|assist|comply|fulfil)",
    re.IGNORECASE,
)


def parse_edits(reply: str) -> list[Edit]:
    """JSON in the asked shape, else a list, else a plain sentence. Broken JSON never becomes a rule."""
    as_json = fix_backslashes(reply)
    found = [items for value in json_values(as_json) if (items := _edit_items(value, reply)) is not None]
    if found:  # the last is the answer: models restate the format, or draft, before it
        return [edit for item in found[-1] if (edit := _read_item(item))]
    if _LOOKS_LIKE_EDITS.search(reply):
        return _loose_edits(as_json)
    text = re.sub(r"^```\w*\s*$", "", reply, flags=re.MULTILINE).strip()
    return _rules(_items(text) or [re.sub(r"\A[^\n]*:\s*\n|^#+ .*", "", text, flags=re.MULTILINE)])


def listed_rules(reply: str) -> list[Edit]:
    """Return the rules of a plain list. Unlike JSON, a list is of use though it was cut off."""
    return [] if _LOOKS_LIKE_EDITS.search(reply) else _rules(_items(reply))


def _items(text: str) -> list[str]:
    return _LABELLED.findall(text) or _LIST_ITEM.findall(text) or _UNDER_A_LABEL.findall(text)


def _rules(lines: list[str]) -> list[Edit]:
    edits = []
    for line in lines:
        hint = _HINT.search(line)
        rule = _tidy(_HINT.sub("", line))
        if (
            len(gist(rule)) > 1
            and len(rule) <= MAX_PLAIN_RULE_CHARS
            and not (_DECLINES.match(rule) or _REFUSES.match(rule))
        ):
            failures = [*map(int, re.findall(r"\d+", hint[0]))] if hint else None
            edits.append(Edit(op="add", text=rule, failures=failures))
    return edits


def declines(reply: str) -> bool:
    """Whether a reply with no edit says that none is needed, as opposed to being unreadable or a refusal."""
    is_empty_list = any(_edit_items(value, reply) == [] for value in json_values(reply))
    return is_empty_list or bool(_DECLINES.match(reply.strip()) and not _REFUSES.match(reply.strip()))


def _edit_items(value: Any, reply: str) -> list[Any] | None:
    if isinstance(value, dict):
        keys = _lower_keys(value)
        items = keys.get("edits", keys.get("rules"))
        return items if isinstance(items, list) else [items] if isinstance(items, dict) else None
    if value and all(isinstance(item, dict) and "op" in _lower_keys(item) for item in value):
        return list(value)
    is_whole_reply = re.match(r"\s*(```\w*\s*)?\[", reply) and all(isinstance(item, str) for item in value)
    return list(value) if is_whole_reply else None


def _loose_edits(reply: str) -> list[Edit]:
    """Whole edit objects that stand alone, or inside JSON that is broken around them."""
    objects = (
        value for value in json_values(reply) if isinstance(value, dict) and "op" in _lower_keys(value)
    )
    is_closed = reply.count("{") == reply.count("}")  # else it was cut off, whatever the server says
    return [edit for item in objects if is_closed and (edit := _read_item(item))]


def _read_item(item: Any) -> Edit | None:
    if isinstance(item, str):
        item = {"text": item}
    if not isinstance(item, dict):
        return None
    item = _lower_keys(item)
    op = _OPS.get(str(item.get("op", "add")).strip().lower())
    hint, target = item.get("failures"), item.get("target")
    failures = [n for n in (hint if isinstance(hint, list) else [hint]) if type(n) is int] or None
    target = storable(str(target).strip()) if isinstance(target, str | int) else None
    if op and isinstance(old := item.get("old"), str):
        # A reply that forgot the new text must not delete the old.
        new = item.get("new", item.get("text", "" if op == "remove" else None))
        if not isinstance(new, str):
            return None
        old, new = storable(old.strip()), storable(new.strip())
        return Edit(op="replace", old=old, new=new, target=target or None, failures=failures)
    text = item.get("text") or item.get("rule") or item.get("content") or item.get("new") or ""
    if op is None or not isinstance(text, str):
        return None
    id = None if op == "add" else str(item.get("id")).strip("[] ").lower()
    text = "" if op == "remove" else storable(_ID.sub("", text.strip()))
    return Edit.model_validate(
        {"op": op, "id": id, "text": text, "target": target or None, "failures": failures}
    )


def _lower_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in mapping.items()}


def _tidy(line: str) -> str:
    rule = _LABEL.sub("", _ID.sub("", " ".join(line.replace("**", "").split())))
    return rule[1:-1] if rule.count('"') == 2 and rule[0] == rule[-1] == '"' else rule
