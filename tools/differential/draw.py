"""The random choices behind one statement, and the text that they give.

One string holds three variants of a query: the one tested, the reference, and the candidates, which
are all the rows that it could return if it had no LIMIT.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import Generic, ParamSpec, TypeVar

from tools.differential.grammar import GRAMMAR
from tools.differential.schemas import Schema

P = ParamSpec("P")
T = TypeVar("T")

TESTED, REFERENCE, CANDIDATES = range(3)
SYMBOL = re.compile(r"<([a-z_]+|-?\d+\.\.\d+)>")
VARIANTS = re.compile("\1([^\1\3]*)\3")
SCOPED = {"t", "q", "g", "d"}


def variants(tested: str, reference: str | None = None, candidates: str | None = None) -> str:
    """Text that differs between the variants; each defaults to the one before."""
    reference = tested if reference is None else reference
    return f"\1{tested}\2{reference}\2{reference if candidates is None else candidates}\3"


def cutoff(clause: str) -> str:
    """A clause that the candidates lack."""
    return variants(clause, candidates="")


def render(text: str, variant: int) -> str:
    while "\1" in text:
        text = VARIANTS.sub(lambda match: match[1].split("\2")[variant], text)
    return text


@cache
def needs(template: str) -> frozenset[str]:
    """The names that must be in scope for a template to be expanded."""
    names = set(SYMBOL.findall(template))
    return frozenset(names & SCOPED | ({"q"} if "guard" in names else set()))


@cache
def alternatives(symbol: str, scope: frozenset[str]) -> tuple[list[str], list[float]]:
    fitting = {text: weight for text, weight in GRAMMAR[symbol].items() if needs(text) <= scope}
    return list(fitting), list(fitting.values())


class Unfit(Exception):
    """The shape that was drawn cannot be used here, so another is drawn."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


@dataclass
class Parameter:
    type: str
    value: str
    other_value: str


@dataclass
class Draw:
    """The state of one statement while it is generated."""

    rng: Random
    schema: Schema
    # The settings ask for the true nearest rows.
    exact: bool
    # Searches break ties by id, so that only one answer is right.
    tiebreak: bool
    # Some constants become parameters.
    prepared: bool
    # Another session holds locks on some rows.
    contended: bool
    skipped: frozenset[str] = frozenset()
    # The table is large, so each outer row costs the reference a long scan.
    large: bool = False
    parameters: list[Parameter] = field(default_factory=list)
    # Commands that come first in the transaction.
    prelude: list[str] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    names: int = 0

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def pick(self, *choices: T) -> T:
        return self.rng.choice(choices)

    def name(self, prefix: str) -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def constant(self, type_name: str, make: Callable[[], str]) -> str:
        value = make()
        if not (self.prepared and self.chance(0.5)):
            return value
        self.parameters.append(Parameter(type_name, value, make()))
        return variants(f"${len(self.parameters)}", value)

    def expand(self, template: str, **scope: str) -> str:
        """Replace the template's symbols, by the grammar."""
        schema, rng = self.schema, self.rng

        def replace(match: re.Match[str]) -> str:
            name = match[1]
            if name in scope:
                return scope[name]
            if name == "vector_type":
                return schema.column_type
            if name == "point":
                kind = schema.column_type
                return self.constant(kind, lambda: f"'{rng.choice(schema.points)}'::{kind}")
            if name == "distance":
                return self.constant("float8", lambda: f"'{rng.choice(schema.radii)}'::float8")
            if ".." in name:
                low, high = map(int, name.split(".."))
                return self.constant("int", lambda: str(rng.randint(low, high)))
            if name == "few" and self.large:
                name = "very_few"
            [chosen] = rng.choices(*alternatives(name, frozenset(scope)))
            return SYMBOL.sub(replace, chosen)

        return SYMBOL.sub(replace, template)


class Shapes(Generic[P, T]):
    """Functions that each make one shape, known by the function's name."""

    def __init__(self) -> None:
        self.makers: dict[str, Callable[P, T]] = {}
        self.weights: dict[str, float] = {}

    def add(self, weight: float) -> Callable[[Callable[P, T]], Callable[P, T]]:
        def register(maker: Callable[P, T]) -> Callable[P, T]:
            self.makers[maker.__name__] = maker
            self.weights[maker.__name__] = weight
            return maker

        return register

    def choose(self, draw: Draw, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Make one of the shapes that fit."""
        left = {name: weight for name, weight in self.weights.items() if name not in draw.skipped}
        while left:
            [name] = draw.rng.choices(list(left), list(left.values()))
            shapes, commands = len(draw.shapes), len(draw.prelude)
            draw.shapes.append(name)
            try:
                return self.makers[name](*args, **kwargs)
            except Unfit:
                del left[name], draw.shapes[shapes:], draw.prelude[commands:]
        raise Unfit
