"""A study's [data] table, which records the keys that have been used so that the others can be rejected."""

import collections
from collections.abc import Collection, Mapping

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.table_io.columns import format_label, normalize_label
from mcstudy.table_io.header import normalize_name

LONG_FORM_KEYS = ("subject", "occasion", "occasions", "value")
_OPTION_KEYS = ("reference", "groups", "order", "numeric", "summary_rows", "sheet")
_ANY_COLUMN = ""  # the key of an order that names no column
_UNUSED_REASONS = {
    "reference": "the table is not read by a column of groups",
    "groups": "the table is not read by a column of groups. To order other categories, use data.order",
    "occasions": "it requires data.subject and data.occasion",
    "value": "it requires data.subject and data.occasion",
}


def _parse_list(key: str, value: object) -> list[str]:
    if isinstance(value, Mapping):
        raise InputError(f"data.{key} takes a name or a list, not a table.")
    items = value if isinstance(value, Collection) and not isinstance(value, str) else [value]
    if not len(items) and key != "summary_rows":
        raise InputError(f"data.{key} is an empty list.")
    return [format_label(item) for item in items]


def _parse_order(column: str, value: object) -> list[str]:
    labels = _parse_list("order", value)
    if len({*map(normalize_label, labels)}) < len(labels):
        raise InputError(f"data.order lists a category twice: {', '.join(labels)}.")
    if len(labels) < 2:
        raise InputError(f'data.order needs two or more categories, as in {{ {column or "dose"} = ["low", "high"] }}.')
    return labels


class DataSettings:
    """The validated keys of [data].

    Attributes:
        columns: The columns of each role that [data] maps.
    """

    def __init__(self, mapping: Mapping[str, object], roles: Collection[str], extra_keys: Collection[str] = ()) -> None:
        """Validate `mapping`, whose keys may be `roles`, the general options or `extra_keys`."""
        valid_keys = {normalize_name(name): name for name in (*_OPTION_KEYS, *extra_keys, *roles)}
        self.columns: dict[str, list[str]] = {}
        self._options: dict[str, list[str]] = {}
        self._orders: dict[str, list[str]] = {}
        self._used: set[tuple[str, str]] = set()
        for raw_key, value in mapping.items():
            prefix, _, column = raw_key.partition(".")  # the command line gives data.order.dose as one key
            if normalize_name(prefix) == "order" and (column or "order" not in roles or isinstance(value, Mapping)):
                orders = value if isinstance(value, Mapping) else {column: value}
                self._orders |= {name: _parse_order(name, labels) for name, labels in orders.items()}
            elif (key := valid_keys.get(normalize_name(raw_key))) is None:
                raise build_unknown_name_error("key in [data]", raw_key, valid_keys.values())
            elif key in self.columns or key in self._options:
                raise InputError(f"[data] has the key {key} twice, in different letter case.")
            else:
                (self.columns if key in roles else self._options)[key] = _parse_list(key, value)
        self._reject_repeated_columns()

    def _reject_repeated_columns(self) -> None:
        columns = [name for names in self.columns.values() for name in names]
        columns += [name for key in ("subject", "occasion", "value") for name in self._options.get(key, ())]
        counts = collections.Counter(map(normalize_name, columns))
        for column in columns:
            if counts[normalize_name(column)] > 1:
                raise InputError(f"[data] names the column '{column}' twice.")

    def get_list(self, key: str) -> list[str] | None:
        """Return the values of the option `key`, or None if it is not set."""
        self._used.add((key, ""))
        return self._options.get(key)

    def get_value(self, key: str) -> str | None:
        """Return the only value of the option `key`, or None if it is not set."""
        values = self.get_list(key)
        if values is not None and len(values) != 1:
            raise InputError(f"data.{key} takes one value, not {len(values)}.")
        return None if values is None else values[0]

    def _select_keys(self, option: str, keys: Collection[str], names: Collection[str]) -> list[str]:
        matches = [key for key in keys if normalize_name(key) in map(normalize_name, names)]
        self._used.update((option, key) for key in matches)
        return matches

    def find_order(self, names: Collection[str], labels: Collection[str]) -> list[str] | None:
        """Return the order that data.order gives a column with any of these `names`, or None.

        An order that names no column applies if it contains one of the column's `labels`.
        """
        keys = self._select_keys("order", self._orders, names)
        unnamed_order = {*map(normalize_label, self._orders.get(_ANY_COLUMN, ()))}
        if not keys and not unnamed_order.isdisjoint(map(normalize_label, labels)):
            keys = self._select_keys("order", self._orders, [_ANY_COLUMN])
        if len({tuple(map(normalize_label, self._orders[key])) for key in keys}) > 1:
            raise InputError(
                f"data.order gives {' and '.join(keys)} different orders, but they share their categories."
            )
        return self._orders[keys[0]] if keys else None

    def is_numeric(self, names: Collection[str]) -> bool:
        """Return whether data.numeric lists any of `names`."""
        return bool(self._select_keys("numeric", self._options.get("numeric", ()), names))

    def reject_unused_keys(self, used_columns: Collection[str]) -> None:
        """Raise InputError for a key that has had no effect. `used_columns` are the columns that have been read."""
        used = {*map(normalize_name, used_columns)}
        reasons = {
            role: "none of the methods takes that column. Name one that does; `mcstudy designs` lists them"
            for role, names in self.columns.items()
            if used.isdisjoint(map(normalize_name, names))
        }
        reasons |= {
            key: _UNUSED_REASONS.get(key, "it does not apply to this table")
            for key in self._options
            if key != "numeric" and (key, "") not in self._used
        }
        for key, names, description in (
            ("order", self._orders, "column of categories"),
            ("numeric", self._options.get("numeric", ()), "predictor"),
        ):
            for name in names:
                if (key, name) not in self._used:
                    column = f"is called '{name}'" if name else "has those labels"
                    reasons[key] = f"no {description} that the methods take {column}"
        for key, reason in reasons.items():
            raise InputError(f"data.{key} would be ignored: {reason}.")
