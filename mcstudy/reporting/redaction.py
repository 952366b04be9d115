"""Remove from a report, which is made to be shared, the text that the user did not write in the study."""

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from mcstudy.replay import find_built_in_declaration

_EXCEPTION = re.compile(r"\A(\w+):\s.*", re.DOTALL)


def redact_failures(failures: pa.Table) -> pa.Table:
    """Reduce each exception and warning in `failures` to its type, since its message can quote data."""
    reasons = [reason and _EXCEPTION.sub(r"\1", reason) for reason in failures["reason"].to_pylist()]
    failures = failures.select([name for name in failures.column_names if name != "traceback"])
    return failures.set_column(failures.column_names.index("reason"), "reason", pa.array(reasons, pa.string()))


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)


def redact_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the defaults of user code: those of a method's options, and the non-numeric ones of a design.

    A manifest without the key `specified` does not distinguish defaults, so all such values are removed from it.
    """
    specified = manifest.get("specified", {"parameters": [], "options": {}})
    study = dict(manifest["study"])
    study["methods"] = [
        method
        if find_built_in_declaration(manifest, method["label"])
        else {key: method[key] for key in ("name", "label", *specified["options"].get(method["label"], ()))}
        for method in study["methods"]
    ]
    if not find_built_in_declaration(manifest, "design"):
        study["parameters"] = {
            name: value
            for name, value in study["parameters"].items()
            if name in specified["parameters"] or _is_numeric(value)
        }
    return {**manifest, "study": study}
