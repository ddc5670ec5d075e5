"""Short names for cases: each says only what tells it from the others."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import takewhile

from attnbench.reports.measurements import Measurement
from attnbench.results.formatting import option_words
from attnbench.results.speedup import CaseKey

_GAP = "…"
_PATTERN_NAME = re.compile(r"([a-z]+):")
_SHORTEST = 20  # that a mask's name is cut to, however long the options
# A word, with the separators before it. Both 0.9 and layer_3 are one word.
_WORD = re.compile(r"[/_:;,. ]*(?:[^/_:;,. ]|(?<=\d)\.(?=\d)|(?<=[a-zA-Z])_(?=\d))+|[/_:;,. ]+")


class Labels:
    """A name of at most `width` characters for each case, unless it takes more to tell them apart.

    `without` names options that the caller shows in some other way.
    """

    def __init__(self, measurements: Iterable[Measurement], width: int = 48, without: Collection[str] = ()) -> None:
        results = {one.case: one.result for one in measurements}
        read = {case: result for case, result in results.items() if result["mask_hash"]}
        words = {case: option_words(result) | {"machine": f"on {result['host']}"} for case, result in read.items()}
        for name in ("mask", "inputs"):  # a file that was edited between runs
            versions = Counter(file for file, _ in {(r[name], r[f"{name}_hash"]) for r in read.values()})
            for case, result in read.items():
                if versions[result[name]] > 1:
                    words[case][f"{name}_hash"] = f"#{result[f'{name}_hash']:.6}"
        inputs = shortened({result["inputs"] for result in read.values()}, width // 2)
        names = [name for name in dict.fromkeys(name for own in words.values() for name in own) if name not in without]
        varying = [name for name in names if len({own.get(name) for own in words.values()}) > 1]
        shared = [next(iter(words.values()))[name] for name in names if name not in (*varying, "machine")]
        self.options = dict.fromkeys(results, "")
        for case, own in words.items():
            if own["inputs"]:
                own["inputs"] = "" if read[case]["inputs"] == read[case]["mask"] else inputs[read[case]["inputs"]]
            self.options[case] = " ".join(filter(None, map(own.get, varying)))
        masks = {str(result["mask"]) for result in results.values()}
        if len(masks) == 1 and all(self.options.values()):
            shared[:0] = masks
            short = dict.fromkeys(masks, "")
        else:
            short = shortened(masks, max(_SHORTEST, width - max(map(len, self.options.values()), default=0) - 1))
        self.shared = " ".join(filter(None, shared))  # what every case has
        self._names = {case: f"{short[str(r['mask'])]} {self.options[case]}".strip() for case, r in results.items()}

    def __getitem__(self, case: CaseKey) -> str:
        return self._names[case]


def shortened(names: Collection[str], width: int) -> dict[str, str]:
    """Drop the folder that all share. Names that are still too long lose their commonest words, but stay distinct."""
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    start = sum(len(level[0]) + 1 for level in takewhile(lambda level: len(set(level)) == 1, levels))
    words = {name: _WORD.findall(name[start:]) for name in sorted(names)}
    labels = {name: name[start:] for name in words}
    taken = Counter(labels.values())
    if all(len(label) <= width for label in labels.values()):
        return labels
    in_all = set.intersection(*({*map(_bare, own)} for own in words.values())) if len(names) > 1 else set()
    holders: dict[str, dict[str, None]] = {}  # for each word, the names that may lose it
    for name, own in words.items():
        pattern = _PATTERN_NAME.match(name)  # its keys mean nothing without it
        for word in map(_bare, own):
            if word in in_all or (len(labels[name]) > width and not (pattern and word == pattern[1])):
                holders.setdefault(word, {})[name] = None
    dropped: dict[str, set[str]] = {name: set() for name in names}
    # The commonest first, and a word with a number only as a last resort.
    for word, own_names in sorted(holders.items(), key=lambda item: (item[0][-1:].isdigit(), -len(item[1]))):
        is_own = len(own_names) == 1 and len(names) > 1
        if is_own or (word not in in_all and all(len(labels[name]) <= width for name in own_names)):
            continue
        changed = {name: _joined(words[name], dropped[name] | {word}) for name in own_names}
        before = Counter(labels[name] for name in changed)
        if len(set(changed.values())) == len(changed) and all(
            label and taken[label] == before[label] for label in changed.values()
        ):
            for name in changed:
                dropped[name].add(word)
            taken.subtract(before)
            taken.update(changed.values())
            labels |= changed
    return labels


def _bare(word: str) -> str:
    return word.lstrip("/_:;,. ")


def _joined(words: list[str], dropped: set[str]) -> str:
    """A gap stands for each run of dropped words between two others."""
    text, gap = "", False
    for word in words:
        if (bare := _bare(word)) in dropped:
            gap = True
        else:
            text += (_GAP + bare if text else bare) if gap else word
            gap = False
    return text
