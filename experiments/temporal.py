"""Human motion (Agarwal and Triggs 2004): tell the pose from the silhouettes so far, and forecast the pose.

Errors are RMSE over the 63 pose columns, in degrees. Ridge penalties are chosen on held-out training sequences.
--quick uses generated oscillations as a stand-in. Writes results.csv.
"""

import functools
from collections.abc import Callable

import common
import numpy as np
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mvh import zoo

VIEWS = ("silhouette", "pose")
HORIZONS = (1, 5, 10, 20)
LAGS, LONG_LAGS = 2, 15
"""The harmonium's default on this data; and for a ridge whose memory is about as long as its filter's."""

Frames = dict[str, np.ndarray]


def stand_in(seed: int) -> tuple[Frames, Frames]:
    """Five sequences of two noisy views of the same oscillations."""
    rng = np.random.default_rng(seed)
    phase = (rng.uniform(0, 7, (5, 1, 2)) + np.arange(80)[:, None] * [0.2, 0.33]).reshape(400, 2)
    signal = np.hstack([np.sin(phase), np.cos(phase)])
    frames = {
        name: signal @ rng.normal(size=(4, 4)) + sd * rng.normal(size=(400, 4))
        for name, sd in zip(VIEWS, (1, 0.02), strict=True)
    }
    frames["sequence"] = np.repeat(np.arange(5), 80)
    return rows(frames, slice(320)), rows(frames, slice(320, None))


def load(path: object) -> tuple[Frames, Frames]:
    found = np.load(str(path))
    train, test = ({name: found[f"{part}_{name}"] for name in VIEWS} for part in ("train", "test"))
    train["sequence"] = np.searchsorted(found["train_starts"], np.arange(len(train["pose"])), side="right")
    return train, test | {"sequence": np.zeros(len(test["pose"]), int)}


def rows(frames: Frames, which: np.ndarray | slice) -> Frames:
    return {name: x[which] for name, x in frames.items()}


def window(frames: Frames, names: tuple[str, ...], count: int) -> np.ndarray:
    """Each frame beside the `count - 1` before it. A sequence's first frame stands in for earlier ones."""
    first = np.searchsorted(frames["sequence"], frames["sequence"])
    lagged = np.maximum(np.arange(len(first))[:, None] - np.arange(count), first[:, None])
    return np.hstack([frames[name][lagged].reshape(len(first), -1) for name in names])


def origins(frames: Frames) -> np.ndarray:
    """The last known frame of each forecast: every one with enough of its sequence on both sides."""
    t = np.arange(LAGS - 1, len(frames["pose"]) - HORIZONS[-1])
    return t[frames["sequence"][t - LAGS + 1] == frames["sequence"][t + HORIZONS[-1]]]


def ridge(x: np.ndarray, y: np.ndarray, sequence: np.ndarray) -> GridSearchCV:
    folds, grid = GroupKFold(min(4, len(set(sequence)))), {"ridge__alpha": np.logspace(-3, 5, 9)}
    search = GridSearchCV(make_pipeline(StandardScaler(), Ridge()), grid, cv=folds, scoring="neg_mean_squared_error")
    return search.fit(x, y, groups=sequence)


def errors(test: Frames, pose: np.ndarray | None, ahead: Callable[[int], np.ndarray] | None = None) -> common.Outcome:
    """Of the pose told from silhouettes, and of the pose `ahead(steps)` of each origin."""
    pairs = {} if pose is None else {"from silhouettes": pose - test["pose"]}
    pairs |= {f"{h} ahead": ahead(h) - test["pose"][origins(test) + h] for h in HORIZONS} if ahead else {}
    return {name: np.sqrt(np.mean(error**2)) for name, error in pairs.items()}


def temporal(train: Frames, test: Frames, seed: int) -> common.Outcome:
    model, t = zoo.TemporalHarmonium(lags=LAGS, sequences="sequence", random_state=seed).fit(train), origins(test)
    known = rows(test, (t[:, None] + np.arange(1 - LAGS, 1)).ravel()) | {"sequence": np.repeat(t, LAGS)}
    future = model.forecast(known, HORIZONS[-1])["pose"]
    return errors(test, model.predict(test, "pose"), lambda h: future[:, h - 1])


def harmonium(train: Frames, test: Frames, seed: int, count: int) -> common.Outcome:
    seen, unseen = ({"silhouette": window(frames, VIEWS[:1], count)} for frames in (train, test))
    model = zoo.MultiViewHarmonium(random_state=seed).fit(seen | {"pose": train["pose"]}, time=True)
    return errors(test, model.predict(unseen, "pose"))


def lagged_ridge(train: Frames, test: Frames, _seed: int, lags: int, forecasts: bool = False) -> common.Outcome:
    """Each horizon has a regression of its own, on the change of pose, so that a large penalty repeats the frame."""
    seen, unseen = (window(frames, VIEWS[:1], lags + 1) for frames in (train, test))

    def ahead(h: int) -> np.ndarray:
        t, u, pose = origins(train), origins(test), train["pose"]
        model = ridge(window(train, VIEWS, lags)[t], pose[t + h] - pose[t], train["sequence"][t])
        return test["pose"][u] + model.predict(window(test, VIEWS, lags)[u])

    return errors(test, ridge(seen, train["pose"], train["sequence"]).predict(unseen), ahead if forecasts else None)


def autoregression(train: Frames, test: Frames, _seed: int) -> common.Outcome:
    """Each column from its own past, with a regression for each horizon."""
    seen, unseen = (
        window(f, VIEWS[1:], LAGS)[origins(f)].reshape(-1, LAGS, f["pose"].shape[1]).T for f in (train, test)
    )

    def ahead(h: int) -> np.ndarray:
        columns = zip(seen, train["pose"][origins(train) + h].T, unseen, strict=True)
        return np.column_stack([LinearRegression().fit(x.T, y).predict(new.T) for x, y, new in columns])

    return errors(test, None, ahead)


MODELS: dict[str, Callable[[Frames, Frames, int], common.Outcome]] = {
    "TemporalHarmonium": temporal,
    "harmonium, one frame": functools.partial(harmonium, count=1),
    "harmonium, same lags": functools.partial(harmonium, count=LAGS + 1),
    "ridge, one frame": functools.partial(lagged_ridge, lags=0),
    "ridge, same lags": functools.partial(lagged_ridge, lags=LAGS, forecasts=True),
    "ridge, long lags": functools.partial(lagged_ridge, lags=LONG_LAGS),
    "autoregression": autoregression,
    "last frame": lambda _, test, __: errors(test, None, lambda _: test["pose"][origins(test)]),
    "mean": lambda train, test, _: errors(test, train["pose"].mean(axis=0), lambda _: train["pose"].mean(axis=0)),
}


def main(argv: list[str] | None = None) -> None:
    options = common.parser("temporal", __doc__, models=False)
    options.add_argument("--folds", action="store_true", help="also score each third of the training sequences")
    args = common.parse(options, argv)
    train, test = stand_in(args.seed) if args.quick else load(common.find_data(args, "pose.npz"))
    results, splits = common.Results(args, train["pose"], test["pose"]), {"test": (train, test)}
    for fold in range(3 * args.folds):
        held = train["sequence"] % 3 == fold
        splits[f"fold {fold}"] = rows(train, ~held), rows(train, held)
    for split, frames in splits.items():
        for seed in args.seeds:
            for name, measure in MODELS.items():
                results.run(functools.partial(measure, *frames, seed), split=split, model=name, seed=seed)
    print(results.summary("split", "model"))


if __name__ == "__main__":
    main()
