"""The steps that take a token's row as equal runs."""

from ..compiler.arrays import Matrix, Vector, dot, peak, summed
from ..compiler.control import loop
from ..compiler.vectors import F32, Value, Variable, zeros
from ..compiler.work import Work
from .functions import exp, inverse_root, sigmoid


def runs_of(x: Matrix, token: Value, count: Value) -> Matrix:
    return Matrix(x.row(token).address, count, x.width // count)


def join(work: Work, out: Matrix, x: Matrix, y: Matrix, runs: Value) -> None:
    for token in work.tokens():
        for run in loop(runs):
            joined = runs_of(out, token, runs).row(run)
            first = runs_of(x, token, runs).row(run)
            second = runs_of(y, token, runs).row(run)
            joined.part(0, first.length).copy_from(work.isa, first)
            joined.part(first.length, second.length).copy_from(work.isa, second)


def repeat(work: Work, out: Matrix, x: Matrix, runs: Value) -> None:
    for token in work.tokens():
        for run in loop(runs):
            runs_of(out, token, runs).row(run).copy_from(work.isa, x.row(token))


def sum_of_runs(work: Work, out: Matrix, x: Matrix, runs: Value) -> None:
    for token, n in work.cells(out):
        total = Variable(zeros(runs, F32, n.count))
        for run in loop(runs):
            total.value += x[token, n + run * out.width]
        out[token, n] = total.value


def gated_copies(work: Work, out: Matrix, x: Matrix, gates: Matrix) -> None:
    for token in work.tokens():
        for run in loop(gates.width):
            share = sigmoid(gates[token, run])
            for n in work.across(x.width):
                out[token, n + run * x.width] = x[token, n] * share


def agreement(work: Work, out: Matrix, x: Matrix, y: Matrix, runs: Value) -> None:
    for token in work.tokens():
        for run in loop(runs):
            pair = [runs_of(each, token, runs).row(run) for each in (x, y)]
            product = dot(work.isa, *pair) * inverse_root(pair[0].length.to(F32))
            root = product.apply("fabs").at_least(1e-6).apply("sqrt").apply("copysign", product)
            out[token, run] = product.equals(0).select(product, root)


def pool(work: Work, out: Matrix, x: Matrix, query: Vector) -> None:
    odds = work.spare(x.width // out.width)
    for token in work.tokens():
        runs = runs_of(x, token, odds.length)
        for run in loop(runs.rows):
            odds[run] = dot(work.isa, runs.row(run), query)
        largest = peak(work.isa, odds, odds[0])
        for n in work.across(odds.length):
            odds[n] = exp(odds[n] - largest)
        share = 1 / summed(work.isa, odds.length, odds.__getitem__)
        for n in work.across(out.width):
            total = Variable(zeros(share, F32, n.count))
            for run in loop(runs.rows):
                total.add_product(runs[run, n], odds[run])
            out[token, n] = total.value * share
