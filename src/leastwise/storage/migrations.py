"""Migration of older model files to the current format, one version at a time.

Each step operates on plain JSON, so it is independent of the runtime classes. Where an old format recorded a value only
in a name or a remark, the step parses it from there.
"""

import base64
import re
from typing import Any

import numpy as np

from leastwise.formula.parser import parse_expression
from leastwise.formula.tree import make_column
from leastwise.sources.missing_tokens import MISSING_TOKENS
from leastwise.storage.matrices import pack_floats, pack_symmetric, unpack_symmetric

Content = dict[str, Any]  # unvalidated JSON


def migrate_content(content: Content) -> Content:
    for step in _MIGRATIONS[content["format_version"] - 1 :]:
        content = step(content)
    return content


def _migrate_format_1(old: Content) -> Content:
    name = old["covariance"]["name"]
    kinds = {"clustered": "clustered", "Newey-West": "newey-west", "robust": "HC1"}
    return old | {
        "format_version": 2,
        "design": old["design"] | {"habits": _migrate_training_format(old), "learnt": old["design"]["centres"]},
        "solution": _migrate_solution(old),
        "smearing": None,
        "errors": kinds.get(name.partition(" ")[0], name),
        "covariance": _migrate_covariance(old["covariance"], old["solution"]["kept"]),
        "remarks": [
            {"kind": "precision" if text.startswith("The saved summary") else "reading", "text": text}
            for text in old["remarks"]
        ],
        "summary": _migrate_statistics(old["summary"], old["design"]),
    }


def _migrate_training_format(content: Content) -> Content:
    """Format 1 stored only each column's unit. It read NA as a level, and two-digit years as at most 2068."""
    design, old = content["design"], content["design"]["habits"]
    columns: dict[str, Content] = {name: {"unit": unit} for name, unit in old["units"].items()}
    if any("with two-digit years" in remark for remark in content["remarks"]):
        columns |= {name: {"latest_year": 2068} for name, kind in design["kinds"].items() if kind == "date"}
    for category, level in {tuple(pair) for _, cell in content["summary"]["keys"] for pair in cell}:
        if words := [word for word in MISSING_TOKENS if word.lower() == level.lower()]:
            (name,) = parse_expression(category).columns
            columns.setdefault(name, {}).setdefault("words", []).extend(words)
    return {"missing_values": old["missing_values"], "decimal_comma": old["decimal_comma"], "columns": columns}


def _migrate_solution(content: Content) -> Content:
    """Format 1 named the chosen terms by their labels."""
    old, chosen = content["solution"], None
    if old["terms"] is not None:
        by_label = {
            ":".join(parse_expression(text).label for text in term): term for term in content["design"]["terms"]
        }
        for part, _ in content["summary"]["keys"]:
            if _infer_role(part) == "gap":
                by_label[re.sub(r"`((?:[^`]|``)*)`", lambda name: name[1].replace("``", "`"), part)] = [part]
        chosen = [by_label[label] for label in old["terms"]]
    settings = old["settings"]
    if settings.get("alpha") is not None:  # format 1 accepted and ignored `rule` when `alpha` was set
        settings = settings | {"rule": "min"}
    return old | {
        "settings": settings,
        "title": old["method"],
        "chosen_terms": chosen,
        "unsettled": old["kept"] is None and old["alpha"] is None,
        "costs": old["history"].get("cost", []),
    }


def _migrate_covariance(old: Content, kept: list[bool] | None) -> Content | None:
    """Format 1 stored a covariance even without inference, and inestimable directions as a projection matrix."""
    if kept is None:
        return None
    clusters = [int(size.replace(",", "")) for size in re.findall(r"\(([\d,]+) clusters\)", old["name"])]
    inestimable_directions = None
    if old["blind"] is not None:
        eigenvalues, eigenvectors = np.linalg.eigh(unpack_symmetric(base64.b64decode(old["blind"]), sum(kept)))
        is_nonzero = eigenvalues > 1e-12
        inestimable_directions = base64.b64encode(
            pack_floats((eigenvectors[:, is_nonzero] * np.sqrt(eigenvalues[is_nonzero])).T)
        ).decode()
    return old | {"heavy": None, "blind": inestimable_directions, "clusters": clusters}


def _migrate_statistics(old: Content, design: Content) -> Content:
    """Format 1 stored parallel lists, and the marginal cells of a and of b in addition to those of a:b."""
    spans = {_to_hashable_key(key): {"low": low, "high": high} for key, low, high in old["spans"]}
    slopes: dict[tuple, Content] = {}
    for key, name, slope in old["slopes"]:
        slopes.setdefault(_to_hashable_key(key), {})[name] = slope

    factor_sets = {(part, frozenset(dict(cell))) for part, cell in old["keys"]}
    marginal_sets = {
        (part, factors)
        for part, factors in factor_sets
        if factors and any(p == part and factors < other_factors for p, other_factors in factor_sets)
    }
    columns, kept_indices = [], []
    for index, (key, shift, rounding_error) in enumerate(zip(old["keys"], old["shift"], old["noise"], strict=True)):
        part, cell = key
        if (part, frozenset(dict(cell))) not in marginal_sets:
            role = _infer_role(part)
            key_fields = {"role": role, "part": part if role in ("term", "gap") else "", "cell": dict(cell)}
            statistic_fields = {
                "span": spans.get(_to_hashable_key(key)),
                "slopes": slopes.get(_to_hashable_key(key), {}),
            }
            columns.append(key_fields | statistic_fields | {"shift": shift, "noise": rounding_error})
            kept_indices.append(index)

    def select_submatrix(text: str | None) -> str | None:
        if text is None:
            return None
        matrix = unpack_symmetric(base64.b64decode(text), len(old["keys"]))
        return base64.b64encode(pack_symmetric(matrix[np.ix_(kept_indices, kept_indices)])).decode()

    parts = {
        name: "~" if make_column(name).text == design["response"] else make_column(name).text
        for name in design["kinds"]
    }
    return old | {
        "ranges": {name: spans[part, ()] for name, part in parts.items() if (part, ()) in spans},
        "totals": {},
        "columns": columns,
        "products": select_submatrix(old["products"]),
        "products_low": select_submatrix(old["products_low"]),
    }


def _infer_role(part: str) -> str:
    if part.startswith("missing("):
        return "gap"
    return {"1": "constant", "~": "target"}.get(part, "term")


def _to_hashable_key(key: list) -> tuple:
    part, cell = key
    return part, tuple(map(tuple, cell))


def _migrate_format_2(old: Content) -> Content:
    """Format 2 had one flag for a decimal comma, and a column's date order only in a remark."""
    design, training_format = old["design"], old["design"]["habits"]
    columns = {name: dict(column_format) for name, column_format in training_format["columns"].items()}
    remarks = [remark["text"].casefold() for remark in old["remarks"]]
    for name, kind in design["kinds"].items():
        if kind == "number" and training_format["decimal_comma"]:
            columns.setdefault(name, {})["decimal"] = ","
        for ending, recorded in _FORMAT_2_REMARKS.items():
            if any(text.endswith(ending) and repr(name).casefold() in text for text in remarks):
                columns.setdefault(name, {}).update(recorded)
    training_format = {"missing_values": training_format["missing_values"], "columns": columns}
    return old | {"format_version": 3, "design": design | {"habits": training_format}}


_FORMAT_2_REMARKS = {
    " with the day first.": {"date_order": "dmy"},
    " with the month first.": {"date_order": "mdy"},
    " with a decimal point.": {"decimal": "."},
}
_MIGRATIONS = (_migrate_format_1, _migrate_format_2)
