"""Padding: the positions whose inputs can be changed without moving the other positions' outputs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hssvd_onnx.arrays import Array, Feed, Shape, is_float
from hssvd_onnx.data.batching import is_close
from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.graph.graph import Graph, declared_shape
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

_SEEN, _TRIED = 64, 3


@dataclass(frozen=True)
class Padding:
    source: str
    """The input that marks it."""
    real: Callable[[Feed], Array]
    """Which of a feed's `[batch, tokens]` are not padding."""
    lifted: Callable[[Feed], Array] | None
    """The source's value if nothing were padding. There is none where a token of its own marks the padding."""
    filler: float | None = None
    """The source's value at a padded position."""
    outputs: frozenset[str] = frozenset()
    """The outputs that have a row for each token."""
    proved: bool = False
    """If not, the drift is held to its limit both with those rows and without them."""

    def rows(self, feed: Feed, shape: Shape) -> Array | None:
        """Which rows of a tensor are not padding, if its first two axes are the batch and the tokens in any order."""
        real = self.real(feed)
        return next((mask for mask in (real, real.T) if mask.shape == shape[:2]), None)


def find_padding(session: Session, samples: Sequence[Feed]) -> Padding | None:
    """Any input of two values may be a mask, of either polarity, and any count may be a length. Names play no part."""
    seen, suspected = list(samples[:_SEEN]), None
    for padding in _candidates(seen):
        partly = [feed for feed in seen if 0 < padding.real(feed).mean() < 1]
        tried = sorted(partly, key=lambda feed: abs(padding.real(feed).mean() - 0.5))[:_TRIED]
        if not tried:
            continue
        with Tolerating(_log, f"{padding.source!r} is not proved to mark padding", ModelError):
            if found := _proved(padding, session, tried):
                return found
        if suspected is None and all(_is_filled(padding, feed) for feed in tried):
            runs = [(feed, session(feed)) for feed in tried]
            aligned = [
                name
                for name in session.wanted
                if all(np.ndim(x[name]) == 3 and padding.rows(feed, x[name].shape) is not None for feed, x in runs)
            ]
            suspected = replace(padding, outputs=frozenset(aligned))
    return suspected


def _candidates(samples: Sequence[Feed]) -> Iterator[Padding]:
    first = samples[0]
    for name, value in first.items():
        if value.dtype.kind not in "fiub" or not value.size or len(first) == 1 or len(np.unique(value)) > 2:
            continue
        levels = np.unique(np.concatenate([np.unique(feed[name]) for feed in samples]))
        for kept, filler in (levels, levels[::-1]) if len(levels) == 2 and value.size > 1 else ():
            yield Padding(name, partial(_marked, name, kept), partial(_filled, name, kept), filler)
    for name, value in first.items():
        if value.dtype.kind in "iu" and value.size and value.shape[1:] in ((), (1,)):
            for other, axis in ((x, axis) for x in first if x != name and first[x].ndim > 1 for axis in (1, 0)):
                if all(feed[name].max() <= feed[other].shape[axis] for feed in samples):
                    yield Padding(name, partial(_within, name, other, axis), partial(_longest, name, other, axis))
    for name, value in first.items():
        if value.dtype.kind in "iu" and value.ndim == 2 and min(feed[name].shape[1] for feed in samples) > 2:
            for last, inner in ((-1, -2), (0, 1)):
                ends = [feed[name][0, last] for feed in samples if feed[name][0, last] == feed[name][0, inner]]
                tokens, counts = np.unique(ends, return_counts=True)
                if counts.max(initial=0) > len(samples) / 2:
                    yield Padding(
                        name, partial(_other_than, name, tokens[counts.argmax()]), None, tokens[counts.argmax()]
                    )


def _marked(name: str, kept: float, feed: Feed) -> Array:
    real = np.atleast_2d(feed[name] == kept)
    if real.ndim > 2 and real.shape[-1] == real.shape[-2]:  # a mask of keys for each query
        real = np.asarray(real.any(-2))
    real = real.reshape(len(real), -1)
    return real.T if real.shape[1] == 1 else real


def _filled(name: str, kept: float, feed: Feed) -> Array:
    return np.full_like(feed[name], kept)


def _within(name: str, other: str, axis: int, feed: Feed) -> Array:
    return np.arange(feed[other].shape[axis]) < feed[name].reshape(-1, 1)


def _longest(name: str, other: str, axis: int, feed: Feed) -> Array:
    return np.full_like(feed[name], feed[other].shape[axis])


def _other_than(name: str, filler: int, feed: Feed) -> Array:
    return np.asarray(feed[name] != filler)


def _carriers(padding: Padding, feed: Feed) -> dict[str, Array]:
    """The inputs with a value for each token, each with its real rows."""
    masks = {name: padding.rows(feed, value.shape) for name, value in feed.items()}
    return {
        name: real
        for name, real in masks.items()
        if real is not None and (name != padding.source or not padding.lifted)
    }


def _is_filled(padding: Padding, feed: Feed) -> bool:
    """Whether some input varies along the real tokens, and is all the same where they aren't."""
    return any(
        (~real).sum() > 1 and _is_even(feed[name][~real]) and not _is_even(feed[name][real])
        for name, real in _carriers(padding, feed).items()
    )


def _is_even(rows: Array) -> bool:
    return bool((rows == rows[:1]).all())


def _proved(padding: Padding, session: Session, samples: Sequence[Feed]) -> Padding | None:
    """Copy real tokens over the padding, and see that nothing but its own rows move.

    That alone also holds for any positions of a model that doesn't mix them, and for the last ones of a causal model.
    So the mask must be what keeps them from mattering, or they must hold nothing.
    """
    if padding.lifted is None:
        return None
    aligned, matters = set(), False
    for feed in samples:
        changed = dict(feed)
        for name, real in _carriers(padding, feed).items():
            changed[name] = feed[name].copy()
            changed[name][~real] = np.resize(feed[name][real][::-1], feed[name][~real].shape)
        if all(np.array_equal(feed[name], changed[name]) for name in feed):
            return None
        before, after = session(feed), session(changed)
        if _moved(padding, feed, before, after):
            return None
        for name, value in before.items():
            if np.ndim(value) == 3 and (rows := padding.rows(feed, value.shape)) is not None:
                is_blank = _is_even(value[~rows]) or (is_float(value) and not np.isfinite(value[~rows]).any())
                if is_blank or not is_close(value, after[name]):
                    aligned.add(name)
        lifted = {padding.source: padding.lifted(feed)}
        matters = matters or _moved(padding, feed, session(feed | lifted), session(changed | lifted))
    if matters or any(_is_filled(padding, feed) for feed in samples):
        return replace(padding, outputs=frozenset(aligned), proved=True)
    return None


def _moved(padding: Padding, feed: Feed, before: Feed, after: Feed) -> bool:
    for name, value in before.items():
        if not isinstance(value, np.ndarray):
            continue
        real = padding.rows(feed, value.shape) if value.shape == after[name].shape else None
        if not (is_close(value, after[name]) if real is None else is_close(value[real], after[name][real])):
            return True
    return False


def trimmer(graph: Graph, session: Session, padding: Padding, samples: Sequence[Feed]) -> Callable[[Feed], Feed] | None:
    """What cuts trailing padding off a feed, if the model gives the same outputs without it. It is most of the work."""
    declared = {value.name: declared_shape(value) or () for value in graph.inputs}
    axes = {name: 1 for name, shape in declared.items() if len(shape) > 1 and isinstance(shape[1], str)}
    if len(shape := declared[padding.source]) > 2 and isinstance(shape[-1], str):
        axes[padding.source] = len(shape) - 1

    def trimmed(feed: Feed) -> Feed:
        real = padding.real(feed)
        length = real.shape[1]
        kept = np.arange(length - int(real.max(0)[::-1].argmax()))
        return feed | {
            name: feed[name].take(kept, axis) for name, axis in axes.items() if feed[name].shape[axis] == length
        }

    sample = min(samples[:16], key=lambda feed: float(padding.real(feed).mean()))
    try:
        padded, cut = session(sample), session(trimmed(sample))
    except ModelError as error:
        _log.info("the padding can't be cut off: %s", one_line(error))
        return None
    for name, value in cut.items():
        if not is_float(value) or not is_close(value, padded[name][tuple(map(slice, value.shape))]):
            return None
    return trimmed if axes else None
