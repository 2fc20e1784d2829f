"""Reads a text against a scene by brute force, with none of the generator's tables or logic."""

import re
from dataclasses import dataclass

MARGIN = 10
_SYNONYMS = {
    "tiny": "small",
    "big": "large",
    "grey": "gray",
    "matte": "rubber",
    "shiny": "metal",
    "metallic": "metal",
    "block": "cube",
    "ball": "sphere",
}
_ADJECTIVE = (
    "(?:small|tiny|large|big|gr[ae]y|red|blue|green|brown|purple|cyan|yellow"
    "|rubber|matte|metallic|metal|shiny)"
)
_EXTREMES = {
    "left": "leftmost|on the left",
    "right": "rightmost|on the right",
    "front": "frontmost|nearest|closest|(?:at|in) the front",
    "behind": "rearmost|f[au]rthest|(?:at|in) the back",
}
_HEAD = re.compile(
    rf"\b(?:(\w+(?:most|est)) )?((?:{_ADJECTIVE} )*)"
    r"(thing|object|cube|block|sphere|ball|cylinder|cone)s?\b"
)
_RELATION = r" (?:that is |that are |are )?(?:to the |on the |in )?(left|right|front|behind)"
_RELATION += r"(?: side)?(?: of)? (?=\d)"
_CHAIN = r"(\d(?:<\w+>\d)*)"
_ATTRIBUTES = {"size": 0, "color": 1, "colour": 1, "material": 2, "shape": 3}
_NAME = f"({'|'.join(_ATTRIBUTES)})"


@dataclass
class Head:
    spans: list
    values: set
    extreme: str | None
    members: list | None = None


def _measure_offset(direction, thing, origin):
    """How far `thing` lies that way from `origin`. It must never be a close call."""
    dx, dy = thing.x - origin.x, thing.y - origin.y
    lead = {"left": -dx, "right": dx, "front": dy, "behind": -dy}[direction]
    assert abs(lead) >= MARGIN
    return lead


def _parse_superlative(words):
    return next(way for way, pattern in _EXTREMES.items() if re.fullmatch(pattern, words))


def _parse_values(words):
    return {_SYNONYMS.get(word, word) for word in words.split()} - {"thing", "object"}


class ParsedText:
    def __init__(self, text, scene):
        self.objects = scene.objects
        self.heads = []
        # "is the 2 left of the 3?" becomes "is 2<left>3"
        form = _HEAD.sub(self._register_head, text).rstrip(".?")
        form = re.sub(r" in (?:the|this) (?:image|picture|scene)$", "", form)
        form = re.sub(r"\b(?:all the|the|an?|some|any) (?=\d)", "", form)
        self.form = re.sub(_RELATION, r"<\1>", form)

    def _register_head(self, match):
        extreme = match[1] and _parse_superlative(match[1])
        self.heads.append(Head([match.span()], _parse_values(match[2] + match[3]), extreme))
        return str(len(self.heads) - 1)

    def members(self, chain):
        number, direction, rest = re.fullmatch(r"(\d)(?:<(\w+)>(.*))?", chain).groups()
        head, things = self.heads[int(number)], self.objects
        found = [i for i, thing in enumerate(things) if head.values <= set(thing.attributes)]
        if head.extreme and found:
            sign = {"left": (-1, 0), "right": (1, 0), "front": (0, 1), "behind": (0, -1)}
            x, y = sign[head.extreme]
            best = max(found, key=lambda i: x * things[i].x + y * things[i].y)
            assert all(
                _measure_offset(head.extreme, things[best], things[i]) for i in {*found} - {best}
            )
            found = [best]
        if direction:
            origin = self.get_unique_object(rest)
            found = [i for i in found if things[i] != origin]
            found = [i for i in found if _measure_offset(direction, things[i], origin) > 0]
        head.members = found
        return found

    def get_unique_object(self, chain):
        (index,) = self.members(chain)
        return self.objects[index]

    def phrases(self):
        if "<" in self.form or re.search(r"0 (?:on|at|in) the ", self.form):
            self.targets()
            return [head.members for head in self.heads]
        return [self.members(str(number)) for number in range(len(self.heads))]

    def targets(self):
        form = re.sub("^(find|show me|point to|where is) ", "", self.form)
        if match := re.fullmatch("0 (.+)", form):
            self.heads[0].extreme, form = _parse_superlative(match[1]), "0"
        return self.members(form)

    def answer(self):
        answer = self._answer()
        return ("no", "yes")[answer] if isinstance(answer, bool) else str(answer)

    def _answer(self):
        def fits(pattern):
            return re.fullmatch(pattern.replace("NP", _CHAIN).replace("NAME", _NAME), self.form)

        if m := fits("(?:is there|are there|can you see|do you see) NP") or fits("NP"):
            return bool(self.members(m[1]))
        if m := fits(f"how many 0 are ({_ADJECTIVE})"):
            self.heads[0].values |= _parse_values(m[1])
            return len(self.members("0"))
        if m := fits(
            "(?:how many|count|(?:what is the )?number of) NP(?: are there| \\w+ you see)?"
        ):
            return len(self.members(m[1]))
        if m := fits("what NAME is NP") or fits("(?:what is the )?NAME of NP"):
            return self._look_up(m[2], m[1])
        if m := fits("NP has what NAME"):
            return self._look_up(m[1], m[2])
        if m := fits("how big is NP") or fits("is NP small or large"):
            return self._look_up(m[1], "size")
        if m := fits("what is NP made of") or fits("is NP rubber or metal"):
            return self._look_up(m[1], "material")
        if m := fits("(?:is|does) NP (?:have )?the same NAME as NP"):
            return self._look_up(m[1], m[2]) == self._look_up(m[3], m[2])
        if m := fits("are NP and NP the same NAME"):
            return self._look_up(m[1], m[3]) == self._look_up(m[2], m[3])
        if m := fits(f"is NP ({_ADJECTIVE})"):
            return _parse_values(m[2]) <= set(self.get_unique_object(m[1]).attributes)
        if m := fits(r"is NP \d"):
            return self.heads.pop().values <= set(self.get_unique_object(m[1]).attributes)
        if m := fits(r"is 0<(\w+)>1"):
            return (
                _measure_offset(m[1], self.get_unique_object("0"), self.get_unique_object("1")) > 0
            )
        m = fits("are there (more|fewer|the same number of|equal numbers of) 0 (?:than|and) 1")
        first, second = len(self.members("0")), len(self.members("1"))
        return {"more": first > second, "fewer": first < second}.get(m[1], first == second)

    def _look_up(self, chain, name):
        value = self.get_unique_object(chain).attributes[_ATTRIBUTES[name]]
        assert value not in self.heads[int(chain[0])].values, "the question gives its answer away"
        return value
