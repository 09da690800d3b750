"""What families are asked for: by the user's `families` argument, and by a model for the columns that it leaves."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mvh.data.containers import Name, Table
from mvh.data.messages import listing, plain, suggest
from mvh.data.views import Views
from mvh.families import Family
from mvh.families.names import FAMILIES
from mvh.schema.named_columns import Remainder, column_names, locate

Request = str | Family | type[Family] | None
"""What `families` asks for a view: a name, an instance, a user's class, or None to infer it."""

NAMES = (*FAMILIES, "lognormal")
"""The names that may be asked for. A log-normal column is the logarithm of its values, in a Gaussian block."""


class Column(NamedTuple):
    """What a model knows of a training column when it chooses its default family.

    Attributes:
        view: the name of its view.
        name: its name, or its position if it has none.
        family: the name of the family that was inferred for it.
        is_target: whether it is in the target view.
        is_ordered: whether it is an ordered pandas categorical.
        view_shape: the shape of one row of its view.
        n_observed: the number of its observed values. This and the next five are meaningful only for numbers.
        low: its minimum.
        high: its maximum.
        mean: its mean.
        std: its standard deviation.
        whole: whether it holds only whole numbers.
        n_rows: the number of training rows.
        n_columns: the number of columns in all the views.
    """

    view: Name
    name: object
    family: str
    is_target: bool
    is_ordered: bool
    view_shape: tuple[int, ...]
    n_observed: int
    low: float
    high: float
    mean: float
    std: float
    whole: bool
    n_rows: int
    n_columns: int


def check_request(request: object) -> Request:
    """Validate one value of `families`. A built-in class, or any spelling of its name, becomes its canonical name."""
    if request is None or isinstance(request, Family):
        return request
    spelling = request.lower().replace("-", "").replace("_", "") if isinstance(request, str) else None
    for name in NAMES:
        if request is FAMILIES.get(name) or spelling == name.replace("_", ""):
            return name
    if isinstance(request, type) and issubclass(request, Family):
        return request
    raise ValueError(f"Unknown family {request!r}.{suggest(request, NAMES)} The families are {', '.join(NAMES)}.")


def requested_families(families: Any, views: Views | Mapping[Name, Table]) -> dict[Name, Request]:
    """Validate a model's `families` argument, and return what it asks for whole views, as view name -> family."""
    return {name: request for (name, position), request in _requests(families, views).items() if position is None}


def requested_columns(families: Any, views: Views | Mapping[Name, Table]) -> dict[Name, dict[int, str]]:
    """Return what a model's `families` argument asks for single columns, as view name -> flat column -> family."""
    columns: dict[Name, dict[int, str]] = {}
    for (name, position), request in _requests(families, views).items():
        if position is not None and isinstance(request, str):
            columns.setdefault(name, {})[position] = request
    return columns


def _requests(families: Any, views: Views | Mapping[Name, Table]) -> dict[tuple[Name, int | None], Request]:
    """Map each view and flat column that `families` names to its request. A column of None is the whole view."""
    tables = views._tables if isinstance(views, Views) else views
    if not isinstance(families, Mapping):
        return {(name, None): check_request(families) for name in tables}
    requests: dict[Any, Any] = {}
    for key, value in families.items():
        name, position = locate(key, tables, " in families")
        if isinstance(value, Mapping) and position is None:
            requests |= {_column_of(tables[name], column): check_request(item) for column, item in value.items()}
        else:
            requests[name, position] = check_request(value)
    for (name, position), request in requests.items():
        if position is not None and not all(isinstance(r, str | None) for r in (request, requests.get((name, None)))):
            raise ValueError(
                f"Column {tables[name].column(position)!r} of view {name!r} is named in families, so its family and"
                " its view's must be given by name. For an instance or a class of your own, make it a view."
            )
    # A column that was split off keeps the family that is named for its table, if that can apply to it alone.
    for name, table in tables.items():
        inherited = requests.get((name, None))
        if isinstance(table, Remainder) and isinstance(inherited, str) and inherited != "multinomial":
            for part in table.separated:
                if part in tables and (inherited == "categorical" or tables[part].dtypes[0].kind in "iuf"):
                    requests.setdefault((part, None), inherited)
    return requests


def _column_of(table: Table, key: object) -> tuple[Name, int | None]:
    """Find a column of this view by its name or, if the columns have no names, by its position."""
    names = column_names(table) or list(map(str, range(table.width)))
    text = str(plain(key))
    if text in names:
        return table.name, None if table.width == 1 else names.index(text)
    for part in table.separated if isinstance(table, Remainder) else ():
        if str(part) == text:
            return part, None
    raise ValueError(
        f"View {table.name!r} has no column {plain(key)!r}, which families names.{suggest(key, names)} Its columns are"
        f" {listing(names, 20)}."
    )
