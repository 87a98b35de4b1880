"""Abstraction prompts: tokens appended to every string of a template."""

import dataclasses
from collections.abc import Callable, Mapping

from icljax.symbols._certify import Certificate, certify
from icljax.symbols._data import pairs
from icljax.symbols._templates import Template, Text, Tokens, is_wildcard, substitution, tokens


@dataclasses.dataclass(frozen=True)
class Abstraction:
    """The result of `abstract`, which describes it."""

    before: Certificate
    after: Certificate

    @property
    def gain(self) -> float:
        return self.after.margin - self.before.margin

    @property
    def extra_cost(self) -> float:
        return min(self.after.costs.values()) - min(self.before.costs.values())

    @property
    def helps(self) -> bool:
        return self.gain > self.extra_cost

    @property
    def surely_helps(self) -> bool:
        return self.gain > min(self.after.costs.values()) + min(self.before.costs.values())


def abstract(
    labels: Mapping,
    train: Mapping,
    test: tuple,
    ridge: float,
    prompt: Text | Mapping[Template, Text],
    kernel: Callable | None = None,
) -> Abstraction:
    """Finds whether appending some tokens to every string helps the classifier.

    `prompt` is the tokens to append, or a dict of them for each template. They are literals, or
    wildcards that the template has. The other arguments are those of `certify`.

    Returns:
        The certificates `before` and `after` the prompt is appended. `gain` is the rise in the
        ideal margin Γ, and `extra_cost` the rise in the least cost B. `helps` says whether the
        guaranteed margin improves. `surely_helps` says whether the actual margin must improve too,
        because the gain exceeds both costs together.

    >>> train = {"ABA": ["aba", "cbc", "dbd", "ibi"], "ABB": ["egg", "ehh", "ejj", "ekk"]}
    >>> echo = icl.symbols.abstract(icl.symbols.equality(), train, ("ABA", "xyx"), 0.1, "B")
    >>> print(f"{echo.gain:.3f} {echo.extra_cost:.3f}", echo.helps)
    0.023 0.049 False
    """
    before = certify(labels, train, test, ridge, kernel)
    suffixes = prompt if isinstance(prompt, Mapping) else dict.fromkeys(labels, prompt)
    if suffixes.keys() != labels.keys():
        raise ValueError(f"prompt needs tokens for each of {list(labels)}; got {list(suffixes)}.")

    def longer(template: Template, text: Text) -> Tokens:
        values, suffix = substitution(template, text), tokens(suffixes[template])
        if unknown := [t for t in suffix if is_wildcard(t) and t not in values]:
            raise ValueError(f"The prompt has a wildcard {unknown[0]} that {template!r} lacks.")
        if text != template and (used := set(suffix) & set(values.values()) - set(values)):
            raise ValueError(f"The prompt's {used.pop()!r} is already a symbol of {text!r}.")
        return (*tokens(text), *(values.get(t, t) for t in suffix))

    names = {template: longer(template, template) for template in labels}
    strings: dict = {}
    for template, text in pairs(labels, train):
        strings.setdefault(names[template], []).append(longer(template, text))
    own = test[0] if isinstance(test[0], str) else tokens(test[0])
    new_labels = {names[template]: label for template, label in labels.items()}
    after = certify(new_labels, strings, (names[own], longer(own, test[1])), ridge, kernel)
    return Abstraction(before, after)
