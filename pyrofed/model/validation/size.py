"""Sizes that would be refused, found before anything that large is allocated."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions.transforms import Transform

from pyrofed.errors import DataError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.handlers import Chooser, Finished, Message
from pyrofed.model.runs.program import Program, at_centre, with_role
from pyrofed.model.runs.rows import rows_by_length
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation.checks import Misaligned, check_sites
from pyrofed.model.validation.purity import refusing_impure

#: A table of all pairs of this many rows takes 32 MB.
MANY_ROWS = 2000
#: The numbers of rows to try first. One alone may equal another size of the model by chance.
FEW_ROWS = (7, 11)


def count_shared(bound: Bound, program: Program, most: int) -> int:
    """The number of shared values. Counting stops beyond ``most``, or where the model fails."""
    count = 0

    def choose(msg: Message, role: Role, transform: Transform) -> Tensor:
        nonlocal count
        if role is Role.SHARED:
            fn = msg["fn"]
            count += math.prod(transform.inverse_shape(fn.batch_shape + fn.event_shape))
            if count > most:
                raise Finished
        return at_centre(msg, role, transform)

    with refusing_impure(bound), torch.no_grad():
        check_few_rows_first(bound, program, choose)
        count = 0
        try:
            program.run(bound, choose)
        except Exception:  # types may clash, as when a float32 layer meets float64 values
            count = 0
            replace(program, lenient=True).run(bound, choose, partial=True)
    return count


def check_few_rows_first(bound: Bound, program: Program, choose: Chooser) -> None:
    """Refuse a column that is broadcast against a row before it makes a table of all pairs."""
    rows = rows_by_length(bound)
    if rows.count(bound) <= MANY_ROWS:
        return
    for count in FEW_ROWS:
        few = rows.take(bound, torch.arange(count))
        sites = replace(program, lenient=True).run(few, choose, partial=True)
        paired = [s for s in with_role(sites, Role.OBSERVED).values() if _has_pairs(s, count)]
        if not paired:
            return
    try:
        check_sites({site.name: site for site in paired}, few)
    except Misaligned as error:
        raise Misaligned(f"{error} (Those are the shapes for its first {count} rows.)") from None
    except DataError:  # any other fault is judged on all rows
        return


def _has_pairs(site: ModelSite, count: int) -> bool:
    fn, _, mask = site.unwrapped()
    parts = (site.value, mask, site.scale())
    shapes = [fn.batch_shape + fn.event_shape, *(getattr(part, "shape", ()) for part in parts)]
    axes = {axis for shape in shapes for axis in range(-len(shape), 0) if shape[axis] == count}
    return len(axes) > 1


def with_few_rows(bound: Bound) -> Bound:
    """The client with two rows, for a model that is too costly to run on all of them."""
    rows = rows_by_length(bound)
    return rows.take(bound, slice(0, min(2, rows.count(bound))))
