"""Parse a formula in lme4's syntax. formulaic expands the operators, and nothing is run as Python."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

lazy from formulaic.errors import FormulaicError
lazy from formulaic.parser import DefaultFormulaParser
lazy from formulaic.parser.algos.tokenize import tokenize

from mcstudy.errors import InputError
from mcstudy.formulas.array_expressions import ArrayExpression, parse_array_expression

MAX_FORMULA_LENGTH = 5000
_MAX_EXPANDED_TERMS = 100_000  # before duplicates are removed
_PLACEHOLDER = "_random_term_"
_WRAPPER = re.compile(r"(I|C|factor|offset)\s*\((.*)\)", re.DOTALL)
_BINOMIAL_OUTCOME = re.compile(r"\s*cbind\s*\(([^,]+),(.+)\)\s*", re.DOTALL)


class Factor(NamedTuple):
    """A variable or a transformation of variables, which `is_categorical` if it is written in C(...)."""

    expression: ArrayExpression
    is_categorical: bool = False

    @property
    def label(self) -> str:
        """The factor's part of a parameter's name: `x_2` for I(x**2)."""
        return "_".join(re.findall(r"\w+", self.expression.text))


type Term = tuple[Factor, ...]  # a product; the intercept is empty


class RandomPart(NamedTuple):
    """The random effects of `terms` for each combination of the variables in `group`."""

    group: tuple[str, ...]
    terms: tuple[Term, ...]
    is_correlated: bool


class Formula(NamedTuple):
    """A parsed formula. Terms are in order of degree. `trials` is set if the outcome is cbind(successes, failures)."""

    text: str
    outcome: str
    trials: ArrayExpression | None
    terms: tuple[Term, ...]
    offsets: tuple[ArrayExpression, ...]
    random_parts: tuple[RandomPart, ...]

    @property
    def factors(self) -> list[Factor]:
        """The distinct factors of the fixed and the random terms."""
        terms = [*self.terms, *(term for part in self.random_parts for term in part.terms)]
        return list(dict.fromkeys(factor for term in terms for factor in term))

    @property
    def group_names(self) -> list[str]:
        """The variables that define the groups of random effects."""
        return list(dict.fromkeys(name for part in self.random_parts for name in part.group))

    @property
    def predictor_names(self) -> list[str]:
        """Every variable except the outcome."""
        return list(dict.fromkeys([*self.value_names, *self.group_names]))

    @property
    def value_names(self) -> list[str]:
        """The variables of the terms, the offsets and the number of trials, except the outcome."""
        expressions = [*(factor.expression for factor in self.factors), *self.offsets, *filter(None, [self.trials])]
        names = [name for expression in expressions for name in expression.names]
        return [name for name in dict.fromkeys(names) if name != self.outcome]


def _count_expanded_terms(node: Any) -> float:
    """Return an upper bound on the number of terms that formulaic builds for the syntax tree `node`."""
    if not hasattr(node, "operator"):
        return 1
    counts = [_count_expanded_terms(argument) for argument in node.args]
    if node.operator.symbol in ("**", "^"):
        exponent = str(getattr(node.args[1], "token", ""))
        if not (exponent.isdecimal() and 1 <= int(exponent) <= 20):
            raise InputError("a power of terms must be an integer from 1 to 20. To square a variable, write I(x**2).")
        if counts[0] == 1:
            raise InputError("a power of one term is that term. To square a variable, write I(x**2).")
        count = counts[0] ** int(exponent)
    elif node.operator.symbol == ":":
        count = counts[0] * counts[1]
    else:
        count = sum(counts) + (counts[0] * counts[1] if node.operator.symbol == "*" else 0)
    if count > _MAX_EXPANDED_TERMS:
        raise InputError(f"it expands to more than {_MAX_EXPANDED_TERMS:,} terms, which is the limit.")
    return count


def _expand_terms(text: str, include_intercept: bool = True) -> list[tuple[str, ...]]:
    """Expand the operators in `text`, and return the texts of each term's factors."""
    if not text.strip():
        raise InputError("a term is missing beside ~ or |.")
    parser = DefaultFormulaParser(include_intercept=include_intercept, feature_flags=set())
    _count_expanded_terms(parser.get_ast(text))
    terms = [
        tuple(factor.expr for factor in term.factors if factor.expr != "1") for term in parser.get_terms(text).root
    ]
    return sorted(dict.fromkeys(terms), key=len)


def _iterate_random_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the range of each outermost parenthesis in `text` that contains a bar."""
    starts: list[int] = []
    has_bar = False
    for token in tokenize(text):
        if token.kind.value == "operator" and "|" in token.token:
            if len(starts) != 1:
                raise InputError("a random term must be in one pair of parentheses, as in (1 | subject).")
            has_bar = True
        elif token.token == "(":
            starts.append(token.source_start)
        elif token.token == ")" and starts:
            start = starts.pop()
            if has_bar and not starts:
                yield start, token.source_start + 1
                has_bar = False


def _parse_name(text: str, description: str) -> str:
    if not text.strip().isidentifier():
        raise InputError(
            f"{description} must be a variable's name, made of letters, digits and underscores, got '{text.strip()}'."
        )
    return text.strip()


def _parse_factor(text: str) -> Factor:
    wrapper = _WRAPPER.fullmatch(text)
    if wrapper and wrapper[1] == "offset":
        raise InputError(f"{text} must be a term of its own, among the fixed effects.")
    if "(" not in text:
        _parse_name(text, "a factor")
    expression = parse_array_expression("the term", wrapper[2] if wrapper else text)
    if not expression.names:
        raise InputError(f"the term {text} contains no variable.")
    return Factor(expression, is_categorical=bool(wrapper and wrapper[1] != "I"))


def _parse_terms(terms: Sequence[tuple[str, ...]]) -> tuple[Term, ...]:
    return tuple(tuple(map(_parse_factor, term)) for term in terms)


def _parse_random_parts(text: str) -> list[RandomPart]:
    """Parse "terms | groups". The groups a/b give a part for a and one for a:b."""
    terms_text, bar, groups_text = re.split(r"(\|\|?)", text, maxsplit=1)
    terms = _parse_terms(_expand_terms(terms_text))
    groups = _expand_terms(groups_text, include_intercept=False)
    if not (terms and groups and all(groups)):
        raise InputError(f"({text}) needs a term before the bar and a grouping variable after it.")
    return [
        RandomPart(tuple(_parse_name(name, "a grouping factor") for name in group), terms, is_correlated=bar == "|")
        for group in groups
    ]


def _parse_outcome(text: str) -> tuple[str, ArrayExpression | None]:
    """Return the outcome's name, and for cbind(successes, failures) the number of trials."""
    match = _BINOMIAL_OUTCOME.fullmatch(text)
    if not match:
        return _parse_name(text, "the outcome (which `scales` can transform)"), None
    outcome = _parse_name(match[1], "the first argument of cbind")
    failures = parse_array_expression("the failures", match[2])
    match failures.tree:
        case ast.BinOp(left=total, op=ast.Sub(), right=ast.Name(id=name)) if name == outcome:
            return outcome, parse_array_expression("the trials", ast.unparse(total))
    return outcome, parse_array_expression("the trials", f"{outcome} + ({failures.text})")


def _parse_text(text: str) -> Formula:
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(f"it has {len(text):,} characters; the limit is {MAX_FORMULA_LENGTH:,}.")
    if text.count("~") != 1:
        raise InputError("it needs one ~, between the outcome and the terms.")
    outcome_text, fixed_text = text.split("~")
    outcome, trials = _parse_outcome(outcome_text)
    spans = list(_iterate_random_spans(fixed_text))
    random_parts = [part for start, stop in spans for part in _parse_random_parts(fixed_text[start + 1 : stop - 1])]
    for start, stop in reversed(spans):
        fixed_text = f"{fixed_text[:start]} {_PLACEHOLDER}{start} {fixed_text[stop:]}"
    terms = _expand_terms(fixed_text)
    placeholders = {(f"{_PLACEHOLDER}{start}",) for start, _ in spans}
    if placeholders != {term for term in terms if any(_PLACEHOLDER in factor for factor in term)}:
        raise InputError("a random term must be added to the others with +.")
    offsets = [term for term in terms if len(term) == 1 and term[0].startswith("offset(")]
    formula = Formula(
        text=text,
        outcome=outcome,
        trials=trials,
        terms=_parse_terms([term for term in terms if term not in placeholders and term not in offsets]),
        offsets=tuple(parse_array_expression("the offset", term[0].removeprefix("offset")) for term in offsets),
        random_parts=tuple(random_parts),
    )
    expressions = [*(factor.expression for factor in formula.factors), *formula.offsets]
    if outcome in formula.group_names or any(outcome in expression.names for expression in expressions):
        raise InputError(f"the outcome {outcome} is also on the right of ~.")
    return formula


def parse_formula(text: str, key: str = "formula") -> Formula:
    """Parse `text`, the value of the setting `key`, or raise `InputError`."""
    try:
        return _parse_text(" ".join(text.split()))
    except InputError as error:
        reason = str(error)
    except SyntaxError:
        reason = "a function's argument is not arithmetic, or has a variable that is named like a Python keyword."
    except (FormulaicError, RecursionError) as error:
        reason = str(error).partition("\n")[0]
    raise InputError(f'{key} = "{text:.200}": {reason}')
