"""Views that a model conditions on. A gap in one takes the training mean; leaving one out is an error."""

from collections.abc import Collection, Mapping

import numpy as np

from mvh.data.containers import Name
from mvh.estimators.diagnostics import warn
from mvh.estimators.encoding import Data
from mvh.estimators.limits import UnsuitableDataError
from mvh.estimators.schema import Schema
from mvh.families import Family


def named(schema: Schema, inputs: Collection[str]) -> tuple[Name, ...]:
    """The views that these blocks make up."""
    return tuple(view for view, blocks in schema.groups.items() if blocks[0] in inputs)


def check_split(title: str, schema: Schema, inputs: Mapping[str, Family], visible: Mapping[str, Family]) -> None:
    """Refuse an energy that doesn't share out the schema's blocks, view by view, between inputs and visible ones."""
    if {**inputs, **visible} != schema.blocks or not visible:
        raise ValueError(
            f"{title} must set self.visible to the views that it is given, less any that it puts in self.inputs, and "
            f"keep at least one: {schema.blocks}."
        )
    for view, blocks in schema.groups.items():
        if len({block in inputs for block in blocks}) > 1:
            raise ValueError(
                f"The view {view!r} mixes kinds of column, so it is the blocks {list(blocks)}. {title} must put all of "
                "them in self.inputs, or none."
            )
    if schema.target in named(schema, inputs):
        raise ValueError(
            f"The target {schema.target!r} is an input of {title}, and so can't be predicted. Use another."
        )


def require(title: str, inputs: Collection[Name], given: Collection[Name]) -> None:
    """Refuse a call that lacks an input."""
    for view in inputs:
        if view not in given:
            raise UnsuitableDataError(
                f"This {title} is conditional on the view {view!r}, which is missing. Pass it in X or, to sample, in"
                " given=."
            )


def check_gaps(schema: Schema, inputs: Collection[Name], data: Data) -> None:
    """Warn of gaps in these views. Columns that the model never sees, such as constant ones, are no gaps."""
    for name in inputs:
        view = schema.views[name]
        for block, positions in view.positions.items():
            gaps = np.isnan(data[block]).reshape(len(data[block]), len(positions), -1)[:, view.modelled[positions]]
            if gaps.any():
                warn(
                    f"The input {name!r} has gaps. An input is never inferred, so they take its training mean. To do"
                    " better, fill them first, for instance with MultiViewHarmonium's impute."
                )
                break
