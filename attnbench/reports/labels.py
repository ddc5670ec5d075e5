"""Short names for cases: each says only what tells it from the others."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import takewhile

from attnbench.reports.measurements import Measurement, grouped
from attnbench.results.formatting import option_words
from attnbench.results.speedup import CaseKey

_GAP = "…"
_SHORTEST = 16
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
            for same_name in grouped(read, lambda case, name=name: read[case][name]).values():  # type: ignore[misc]
                if len({read[case][f"{name}_hash"] for case in same_name}) > 1:
                    for case in same_name:
                        words[case][f"{name}_hash"] = f"#{read[case][f'{name}_hash']:.6}"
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
    holders: dict[str, dict[str, None]] = {}
    for name, own in words.items():
        for word in own:
            holders.setdefault(_bare(word), {})[name] = None
    any_too_long = max(map(len, labels.values()), default=0) > width
    dropped: set[str] = set()
    # The commonest first, and a number only as a last resort.
    for word, own_names in sorted(holders.items(), key=lambda item: (item[0][-1:].isdigit(), -len(item[1]))):
        in_all = len(own_names) == len(names) > 1
        too_long = any_too_long if in_all else any(len(labels[name]) > width for name in own_names)
        if not too_long or (len(own_names) == 1 and len(names) > 1):
            continue
        changed = {name: _joined(words[name], dropped, word) for name in own_names}
        before = Counter(labels[name] for name in changed)
        if len(set(changed.values())) == len(changed) and all(
            label and taken[label] == before[label] for label in changed.values()
        ):
            dropped.add(word)
            taken.subtract(before)
            taken.update(changed.values())
            labels |= changed
    return labels


def _bare(word: str) -> str:
    return word.lstrip("/_:;,. ")


def _joined(words: list[str], dropped: set[str], also: str) -> str:
    """A gap stands for each run of dropped words between two others."""
    text, gap = "", False
    for word in words:
        if (bare := _bare(word)) in dropped or bare == also:
            gap = True
        else:
            text += (_GAP + bare if text else bare) if gap else word
            gap = False
    return text
