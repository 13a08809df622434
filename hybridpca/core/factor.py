"""Moments held as rows `F` whose products `F.T @ F` are the scatter matrix.

With fewer rows than features this is smaller than the matrix. It is also what a sketch is, once rows are folded.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hybridpca.core.moments import Marginals, Moments, marginals_of, split_sum
from hybridpca.core.rows import Array, dense, require_complete
from hybridpca.core.summarise import TOO_LARGE, near_mean, product_dtype, summarise
from hybridpca.core.tiling import Tile
from hybridpca.errors import InputError

# Smaller pieces are copied together, so that their number stays low.
_LEAST_PIECE_ROWS = 64


class Piece(NamedTuple):
    rows: Array  # (rows, features)
    # (2, rows): how many input rows each one stands for, and about how much of the scatter's trace.
    weights: Array


@dataclass(frozen=True, eq=False)
class Factor:
    """Never changed once made. The fields are as in `Moments`; `squares` is the scatter's exact diagonal."""

    count: float
    mean: Array
    mean_tail: Array
    squares: Array
    pieces: tuple[Piece, ...]
    epsilon: float
    collisions: Array

    @property
    def n_rows(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def __sizeof__(self) -> int:
        return sum(piece.rows.nbytes for piece in self.pieces) + 3 * self.mean.nbytes

    def columns(self, chosen: slice) -> Array:
        return np.concatenate([piece.rows[:, chosen] for piece in self.pieces])

    def marginals(self) -> Marginals:
        held = self.squares
        if self.collisions.any():
            held = sum((_column_squares(piece.rows) for piece in self.pieces), np.zeros(len(held)))
        return marginals_of(self.count, self.mean, held, self.squares - held, self.collisions, self.epsilon)


def even_piece(rows: Array, counts: Array, trace: float) -> Piece:
    """A piece whose input rows are taken to share `trace` evenly."""
    return Piece(rows, np.outer([1, trace / counts.sum()], counts))


def centre(rows: Any, precision: str, first_row: int = 0, weights: Array | None = None) -> Factor:
    """The exact factor of `rows` (at least one row, features): a centred copy."""
    values, dtype = dense(rows), product_dtype(rows.dtype, precision)
    require_complete(values, first_row)
    with np.errstate(over="ignore", invalid="ignore"):
        origin = near_mean(values)
        centred = np.subtract(values, origin, order="C")
        shift = centred.mean(axis=0, dtype=np.float64) if weights is None else weights @ centred / weights.sum()
        centred -= shift.astype(centred.dtype)
        if weights is not None:
            centred *= np.sqrt(weights[:, None])
        squares = _column_squares(centred)
    if not np.isfinite(squares.sum()):
        raise InputError(TOO_LARGE)
    counts, count = (np.ones(len(values)), len(values)) if weights is None else (weights, float(weights.sum()))
    piece = even_piece(narrowed(centred, squares, dtype), counts, squares.sum())
    mean, tail = split_sum(origin.astype(np.float64), shift)
    return Factor(count, mean, tail, squares, (piece,), float(np.finfo(dtype).eps), np.zeros(2))


def narrowed(rows: Array, squares: Array, dtype: np.dtype[Any]) -> Array:
    """`rows` as `dtype`, if its range holds them."""
    fits = squares.max() < 1e60 and squares[squares > 0].min(initial=1) > 1e-60
    return rows.astype(dtype, copy=False) if fits else rows


def join(*parts: Factor) -> Factor:
    """The factor of all the parts' rows together."""
    whole = parts[0]
    for part in parts[1:]:
        count = whole.count + part.count
        gap = (part.mean - whole.mean) + (part.mean_tail - whole.mean_tail)
        # The distance between the two means is one more row.
        between = gap * np.sqrt(whole.count * part.count / count)
        epsilon = max(whole.epsilon, part.epsilon)
        row = narrowed(between[None], between**2, part.pieces[0].rows.dtype)
        pieces = _appended(whole.pieces, (even_piece(row, np.ones(1), between @ between), *part.pieces))
        mean, tail = split_sum(whole.mean, whole.mean_tail + gap * (part.count / count))
        squares = whole.squares + part.squares + between**2
        whole = Factor(count, mean, tail, squares, pieces, epsilon, whole.collisions + part.collisions)
    return whole


def condense(factor: Factor, tile: Tile) -> Moments:
    """One tile of the factor's moments."""
    rows = np.concatenate([tile.columns_of(piece.rows) for piece in factor.pieces])
    about_own_mean = summarise(rows, tile.rebased())
    layout, scatter = about_own_mean.layout, about_own_mean.scatter
    layout.add_outer(scatter, about_own_mean.mean[None], np.array([len(rows)]))
    sketched = layout.symmetric and factor.collisions.any()
    return replace(
        about_own_mean,
        count=factor.count,
        mean=tile.columns_of(factor.mean),
        mean_tail=tile.columns_of(factor.mean_tail),
        epsilon=factor.epsilon,
        collisions=factor.collisions,
        diagonal_error=tile.columns_of(factor.squares) - layout.diagonal(scatter) if sketched else 0.0,
    )


def _column_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", rows, rows, dtype=np.float64))


def _appended(pieces: tuple[Piece, ...], more: tuple[Piece, ...]) -> tuple[Piece, ...]:
    joined = list(pieces)
    for piece in more:
        small = (at for at in (-1, -2) if len(joined) >= -at and len(joined[at].rows) < _LEAST_PIECE_ROWS)
        if len(piece.rows) < _LEAST_PIECE_ROWS and (at := next(small, None)) is not None:
            other = joined.pop(at)
            piece = Piece(np.vstack([other.rows, piece.rows]), np.hstack([other.weights, piece.weights]))
        joined.append(piece)
    return tuple(joined)
