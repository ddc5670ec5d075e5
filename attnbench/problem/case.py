"""The options of a case, declared once. The CLI, `attnbench.run`, sweep configs and the record all follow from this."""

# ruff: noqa: RUF009

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, NamedTuple, get_origin

from annotated_types import Ge, Gt, Le

Count = Annotated[int, Ge(1), Le(2**31 - 1)]
Natural = Annotated[int, Ge(0), Le(2**63 - 1)]
Positive = Annotated[float, Gt(0)]
Tuning = tuple[tuple[str, Any], ...]
DISTRIBUTIONS = ("normal", "uniform")
# Where a baseline lacks a type, an earlier one of these stands in. So with a baseline, types run in this order.
BASELINE_TYPES = ("fp32", "fp64", "bf16", "fp16", "int8")
NO_INPUTS_FILE = "no such file; the choices are normal, uniform or an .npz file"


class Option(NamedTuple):
    name: str
    type: Any
    default: Any
    group: str  # "Problem" options fix the gold; "Kernels" and "Measuring" options do not
    metavar: str  # empty for a flag
    help: str

    @property
    def is_list(self) -> bool:
        """Whether one value of it is a list. Several values of any other option make a grid of cases."""
        return get_origin(self.type) is tuple


def _option(default: Any, group: str, metavar: str, help: str) -> Any:
    return field(default=default, metadata={"group": group, "metavar": metavar, "help": help})


@dataclass(frozen=True)
class Case:
    """One problem in one type, the kernels to try on it, and how to measure them."""

    mask: str | None = _option(None, "Problem", "FILE|PATTERN", "A mask file, or a pattern such as causal:n=1024.")
    head_mask: tuple[str, ...] = _option((), "Problem", "FILE|PATTERN", "In place of --mask: repeat for each head.")
    drop_zeros: bool = _option(False, "Problem", "", "Leave out stored entries whose value is zero.")
    undirected: bool = _option(False, "Problem", "", "Add each entry's mirror image to a square mask.")
    self_loops: bool = _option(False, "Problem", "", "Add the diagonal to a square mask.")
    d: Count | None = _option(None, "Problem", "N", "Channels of Q and K; 64 unless given.")
    dv: Count | None = _option(None, "Problem", "N", "Channels of V and the output; d unless given.")
    batch: Count | None = _option(None, "Problem", "N", "Batch items; 1 unless given.")
    heads: Count | None = _option(None, "Problem", "N", "Query heads; 1 unless given.")
    kv_heads: Count | None = _option(None, "Problem", "N", "Key and value heads, a divisor of the query heads.")
    dtype: Literal["fp64", "fp32", "fp16", "bf16", "int8"] = _option(
        "fp32", "Problem", "TYPE", "fp64, fp32, fp16, bf16 or int8; repeat to compare types."
    )
    causal: bool = _option(False, "Problem", "", "Keep only key <= query + n - m.")
    padding: Annotated[float, Ge(0), Le(1)] = _option(0.0, "Problem", "SHARE", "The chance that a key is padding.")
    lengths: tuple[Natural, ...] = _option((), "Problem", "N,N", "Keys in each batch item; the rest is padding.")
    inputs: str = _option("normal", "Problem", "KIND|FILE", "normal, uniform, or an .npz file of q, k, v and more.")
    seed: Natural = _option(0, "Problem", "N", "Seeds the inputs and the padding.")
    scale: float | None = _option(None, "Problem", "X", "Multiplies the scores; 1/sqrt(d) unless given.")
    layout: Literal["bhsd", "bshd", "packed"] = _option("bhsd", "Problem", "NAME", "bhsd, bshd or packed.")
    mode: Literal["forward", "backward"] = _option("forward", "Problem", "PASS", "forward or backward; may repeat.")
    bias: Literal["normal"] | None = _option(None, "Problem", "normal", "Add a (heads, m, n) bias to the scores.")
    edge_bias: Literal["normal", "values"] | None = _option(
        None, "Problem", "normal|values", "Add a bias for each entry: drawn, or the mask file's own values."
    )
    alibi: bool = _option(False, "Problem", "", "Subtract ALiBi's usual slopes times the distance.")
    softcap: Positive | None = _option(None, "Problem", "X", "Cap the scores as X * tanh(score / X).")
    sinks: bool = _option(False, "Problem", "", "Give each head a seeded attention sink.")
    return_lse: bool = _option(False, "Problem", "", "The forward pass also writes each row's log-sum-exp.")

    kernel: tuple[str, ...] = _option(
        (), "Kernels", "NAME|FILE", "A name, mine.py:function, libmine.so, mine.cu or all; may repeat."
    )
    kernel_arg: Tuning = _option((), "Kernels", "KEY=VALUE", "A tuning value, for the kernels that take it.")
    backend: Literal["cpu", "gpu"] | None = _option(None, "Kernels", "NAME", "cpu or gpu; each available unless given.")
    threads: Count | Literal["all"] = _option("all", "Kernels", "N", "CPU threads; all is one for each usable core.")
    baseline: str | None = _option(None, "Kernels", "NAME", "The kernel that speed-ups are measured against.")

    check: str = _option("all", "Measuring", "all|rows:N", "Check every output row, or a sample of N in each head.")
    tolerance: Positive | None = _option(None, "Measuring", "X", "The largest error that passes, if not the formula's.")
    cache: Literal["cold", "warm"] | None = _option(
        None, "Measuring", "cold|warm", "Cold on a GPU and warm on a CPU, unless given."
    )
    warmup: Natural | None = _option(None, "Measuring", "N", "Untimed calls; until steady unless given.")
    iters: Count | None = _option(None, "Measuring", "N", "Timed calls; until the median is stable unless given.")
    budget: Positive = _option(0.3, "Measuring", "SECONDS", "How long to sample for a stable median.")
    repeats: Count = _option(1, "Measuring", "N", "Time each kernel in this many fresh processes.")
    timeout: Positive = _option(600.0, "Measuring", "SECONDS", "The longest a kernel may prepare, or one call take.")
    label: str | None = _option(None, "Measuring", "SYSTEM", "A name for this system, kept in the results.")

    excluded: tuple[str, ...] = ()  # kernels that a sweep's config rules out
    # What a name above stands for where it does not speak for itself: a path from a config's folder, or an object.
    sources: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def source(self, name: str) -> Any:
        return self.sources.get(name, name)

    @property
    def mask_names(self) -> tuple[str, ...]:
        """Empty where the mask comes with the inputs."""
        return self.head_mask if self.mask is None else (self.mask,)

    @property
    def mask_label(self) -> str:
        return "; ".join(self.mask_names) or self.inputs

    @property
    def mask_key(self) -> tuple[Any, ...]:
        """Equal for cases that read the same masks."""
        return self.mask_label, self.drop_zeros, self.undirected, self.self_loops, self.edge_bias == "values"

    @property
    def gold_key(self) -> tuple[Any, ...]:
        """Equal for cases that share a gold."""
        return (*(getattr(self, name) for name in PROBLEM_OPTIONS if name != "layout"), self.check)

    @property
    def sampled_rows(self) -> int | None:
        return None if self.check == "all" else int(self.check.removeprefix("rows:"))

    @property
    def thread_count(self) -> int:
        from attnbench.cores import usable_cores

        return usable_cores() if self.threads == "all" else self.threads


OPTIONS = {f.name: Option(f.name, f.type, f.default, **f.metadata) for f in fields(Case) if f.metadata}
PROBLEM_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.group == "Problem")
