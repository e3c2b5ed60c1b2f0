"""Removing what files of formats 1 and 2 disclose, so that it reaches no new file, report or query."""

import re

import numpy as np
from msgspec import structs

from leastwise.design.keys import Role
from leastwise.numerics.double_double import combine_high_low, get_low_part, to_float64
from leastwise.storage.matrices import pack_symmetric, unpack_symmetric
from leastwise.storage.schema import StoredModel, StoredStatistics
from leastwise.sufficient_statistics.stack import BatchedGramMatrix

# Both match remarks as formats 1 and 2 wrote them.
_SINGLE_GROUP_REMARK = "This is the fit of the rows whose "
_REMARK_DIRECTORY = re.compile(
    r"^((?:Skipped [\d,]+ rows?|The last row) of (?:sheet .*? of )?).*[/\\](?=.* (?:with totals|is labelled like))"
)


def redact_stored_model(model: StoredModel) -> StoredModel:
    """Strip directories from the remarks, and recentre a single group's model, whose shifts were one of its rows."""
    remarks = tuple(structs.replace(remark, text=_REMARK_DIRECTORY.sub(r"\1", remark.text)) for remark in model.remarks)
    is_single_group = any(remark.text.startswith(_SINGLE_GROUP_REMARK) for remark in remarks)
    summary = _recentre_statistics(model.summary) if is_single_group and model.design.intercept else model.summary
    return structs.replace(model, remarks=remarks, summary=summary)


def _recentre_statistics(summary: StoredStatistics) -> StoredStatistics:
    columns, size = summary.columns, len(summary.columns)
    low = None if summary.products_low is None else unpack_symmetric(summary.products_low, size)
    gram_batch = BatchedGramMatrix(
        gram=combine_high_low(unpack_symmetric(summary.products, size), low)[:, :, None],
        shift=np.array([[column.shift] for column in columns]),
        rounding_error=np.array([[column.noise] for column in columns]),
        rows=np.array([summary.rows]),
    ).recentre(np.array([column.role is not Role.CONSTANT and not column.cell for column in columns]))
    gram = gram_batch.gram[:, :, 0]
    low = get_low_part(gram)
    return structs.replace(
        summary,
        columns=[
            structs.replace(column, shift=shift, noise=rounding_error)
            for column, shift, rounding_error in zip(
                columns, gram_batch.shift.flat, gram_batch.rounding_error.flat, strict=True
            )
        ],
        products=pack_symmetric(to_float64(gram)),
        products_low=None if low is None else pack_symmetric(low),
    )
