"""The parser of the command line: every subcommand and its flags. It imports no heavy library."""

import difflib
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterable
from typing import Any, NoReturn

from mvh import __version__

DEFAULT_MODEL = "multi-view-harmonium"
BASELINES = ("kernel-ridge-baseline", "cca", "ridge-baseline", "mean-baseline")
"""The registered names of the models that `compare` and `demo` set beside the default one."""

_EXAMPLES = """examples:
  mvh demo
  mvh fit rna=rna.csv drugs=drugs.csv -o model.mvh --report report.html
  mvh predict model.mvh rna=new.csv --view drugs -o predicted.csv

'mvh COMMAND --help' lists a command's options."""
_TABLE_OUTPUT = "a .csv, .tsv, .csv.gz, .xlsx or .parquet file, or - for CSV on standard output"


class _Parser(ArgumentParser):
    """A parser that raises ValueError for a mistake, where argparse would print its usage and exit."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See '{self.prog} --help'.")


def parse(argv: list[str]) -> Namespace:
    """Parse one command line.

    Args:
        argv: The arguments after "mvh".

    Returns:
        The value of each flag. `run` names the function that carries out the command, as "module:function".

    Raises:
        ValueError: If the command line is wrong.

    >>> args = parse(["fit", "a.csv", "--seed", "3", "b.csv"])
    >>> args.run, args.files, args.seed
    ('fitting:fit', ['a.csv', 'b.csv'], 3)
    """
    parser, commands = _build_parsers()
    if not argv or argv[0].startswith("-"):
        parser.parse_args(argv or ["--help"])
    if argv[0] not in commands:
        parser.error(f"unknown command {argv[0]!r}.{_suggestion(argv[0], commands)}")
    command = commands[argv[0]]
    args, unknown = command.parse_known_intermixed_args(argv[1:])  # Flags may stand between the files.
    if unknown:
        flag = unknown[0].partition("=")[0]
        command.error(f"unknown argument {unknown[0]!r}.{_suggestion(flag, command._option_string_actions)}")
    return args


def _suggestion(word: str, known: Iterable[str]) -> str:
    """Suggest the known word nearest to a misspelt one. `mvh.data.messages.suggest` would load heavy libraries."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _build_parsers() -> tuple[ArgumentParser, dict[str, _Parser]]:
    """Return the main parser, and the parser of each command by name."""
    parser = _Parser(prog="mvh", description="Learn from several views of the same samples.", epilog=_EXAMPLES)
    parser.add_argument("--version", action="version", version=f"mvh {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, text: str) -> ArgumentParser:
        sub = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        sub.set_defaults(run=f"{module}:{name}")
        return sub

    demo = command("demo", "demo", "fit, compare and report on built-in handwritten digits")
    demo.add_argument("-o", "--output", default="mvh-demo", metavar="FOLDER", help="default: %(default)s")
    _add_seed(demo)

    fit = command("fit", "fitting", "fit a model to files, one for each view")
    fit.add_argument("-o", "--output", default="model.mvh", metavar="FILE", help="default: %(default)s")
    fit.add_argument(
        "--model", default=DEFAULT_MODEL, help="a name from 'mvh models', or file.py:Class (default: %(default)s)"
    )
    fit.add_argument("--checkpoint", metavar="FILE", help="save progress here, and resume from it if it exists")
    _add_training(fit)

    predict = command("predict", "applying", "predict one view or column from the rest")
    _add_saved_model(predict)
    predict.add_argument(
        "--view", help="the view or the column to predict (default: the target, or the only view not given)"
    )
    predict.add_argument("-o", "--output", default="-", metavar="FILE", help=f"{_TABLE_OUTPUT} (the default)")
    kind = predict.add_mutually_exclusive_group()
    kind.add_argument("--std", action="store_true", help="add each column's standard deviation, as COLUMN_std")
    kind.add_argument("--probabilities", action="store_true", help="give each class's probability, not a label")

    transform = command("transform", "applying", "give each sample's latent features")
    _add_saved_model(transform)
    transform.add_argument(
        "-o", "--output", default="-", metavar="FILE", help=f"an .h5ad or .h5mu file, {_TABLE_OUTPUT} (the default)"
    )

    impute = command("impute", "applying", "fill the missing values in every view")
    _add_saved_model(impute)
    impute.add_argument(
        "-o", "--output", default="filled", metavar="FOLDER", help="or an .h5ad or .h5mu file (default: %(default)s)"
    )
    impute.add_argument("--format", default="csv", choices=["csv", "tsv", "csv.gz", "tsv.gz", "xlsx", "parquet"])
    impute.add_argument("--std", action="store_true", help="also write standard deviations, as VIEW_std")

    for sub in (transform, impute):
        group = sub.add_argument_group("writing .h5ad and .h5mu", "Results join the file, or else a copy of the input.")
        group.add_argument("--key", metavar="NAME", help="names the results, as in obsm['X_NAME'] (default: mvh)")
        group.add_argument("--overwrite", action="store_true", help="replace results that have those names")

    compare = command("compare", "fitting", "score models and baselines on held-out samples")
    compare.add_argument("-o", "--output", metavar="FILE", help=f"write every score to {_TABLE_OUTPUT}")
    compare.add_argument(
        "--models",
        "--model",
        action="append",
        metavar="A,B",
        help=f"names or file.py:Class (default: {','.join((DEFAULT_MODEL, *BASELINES))})",
    )
    compare.add_argument("--cv", type=int, metavar="K", help="cross-validate in K folds (default: hold out a fifth)")
    _add_training(compare)

    for sub in (fit, predict, transform, impute, compare):
        _add_files(sub)

    models = command("models", "models", "list the models, or one model's options")
    models.add_argument("name", nargs="?")
    return parser, commands.choices


def _add_seed(parser: ArgumentParser) -> None:
    def seed(text: str) -> int:
        if not text.isdecimal():
            raise ArgumentTypeError(f"{text!r} is not a whole number from 0")
        return int(text)

    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="default: 0")


def _add_training(parser: ArgumentParser) -> None:
    """Add the flags that `fit` and `compare` share."""
    add = parser.add_argument
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a model's option: n_shared=8, trainer__k=5")
    add(
        "--family",
        action="append",
        default=[],
        metavar="VIEW=NAME",
        help="of a view or a column: ordinal, poisson, ...",
    )
    add("--target", metavar="NAME", help="the view or the column to predict")
    add("--covariates", action="append", default=[], metavar="A,B", help="views or columns to condition on, not model")
    add("--groups", metavar="COLUMN", help="names each row's group, such as its patient; it is not modelled")
    add("--time", metavar="COLUMN", help="gives each row's time, as a number or a date; it is not modelled")
    add("--in-time-order", action="store_true", help="the rows are a series, first to last")
    add("--report", metavar="FILE.html", help="write a page of factors, and held-out scores beside baselines")
    add("--metadata", metavar="FILE", help="a table about the samples, which the report sets the factors against")
    add("--color", metavar="COLUMN", help="the column of --metadata to colour the samples by (default: the clearest)")
    _add_seed(parser)


def _add_saved_model(parser: ArgumentParser) -> None:
    """Add the arguments that name a saved model."""
    parser.add_argument("saved", metavar="MODEL.mvh", help="a file that 'mvh fit' wrote")
    parser.add_argument("--model", metavar="FILE.py:CLASS", help="your own class, if the model was fitted with one")


def _add_files(parser: ArgumentParser) -> None:
    """Add the input files, and the flags that say how to read them."""
    bare = "a bare FILE is named after itself, or gives a view for each .h5mu modality or 10x feature type"
    parser.add_argument("files", nargs="+", metavar="VIEW=FILE", help=bare)
    group = parser.add_argument_group("reading files", "A value is for every file; VIEW=VALUE is for one.")

    def add(flag: str, metavar: str, text: str) -> None:
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)

    add("--id", "COLUMN", "the column of ids (default: the first, if it looks like one)")
    group.add_argument("--no-id", action="store_true", help="pair rows by position")
    group.add_argument("--transpose", action="store_true", help="features are in rows, in every file")
    add("--transpose-view", "VIEW", "features are in rows, in this view's file")
    add("--header", "ROW", "the header's row number, or 0 for none (default: found)")
    add("--decimal", "MARK", "'.' or ',' (default: found)")
    add("--encoding", "NAME", "such as cp1251 (default: Unicode, else Windows-1252)")
    add("--text", "COLUMN", "read this column as categories")
