"""Captured array expressions, against NumPy."""

import numpy as np
import pytest

from sb3_dpg.deep.cpu.stream import Stream
from sb3_dpg.jit.task_graph import TaskGraph

EXPRESSIONS = {
    "broadcast": lambda x, y: (2 - x) * y / (1 + abs(y)) + x[:, 0][:, None],
    "columns": lambda x, y: np.minimum(*list(x.T)[:2]) + np.maximum(x[:, 2], y[1]),
    "reductions": lambda x, y: x.sum() + x.T.mean() * x.max(),
    "clip": lambda x, y: -x.clip(-0.5, 0.5) + y.clip(None, 0.1),
    "power and comparison": lambda x, y: (x * x) ** 0.5 + (x.clip(0, 1) == 0),
    "tanh": lambda x, y: np.tanh(3 * x).reshape(-1),
}


def capture(function, *arrays):
    """Return a graph of `function` on the live values of `arrays`, and its result."""
    stream = Stream()
    with stream.capture() as nodes:
        result = function(stream, *map(stream.read, arrays))
    return TaskGraph(nodes), result


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_replays_match_numpy(name):
    rng, x, y = np.random.default_rng(0), np.zeros((3, 7), np.float32).T, np.zeros(3)
    graph, result = capture(lambda _, *arrays: EXPRESSIONS[name](*arrays), x, y)
    for special_value in (0.0, np.nan, 1.0):
        x[...], y[...] = rng.normal(size=x.shape), rng.normal(size=y.shape)
        x[2, 1] = x[3, 2] = special_value
        graph.run()
        np.testing.assert_allclose(result.memory, EXPRESSIONS[name](x.astype(np.float64), y), rtol=1e-6)


@pytest.mark.parametrize("function", [bool, float, lambda x: x.T.reshape(-1), lambda x: np.add(x, 1, out=x)])
def test_operation_that_cannot_be_replayed_raises(function):
    with pytest.raises(TypeError):
        capture(lambda _, x: function(x), np.zeros((2, 2)))


@pytest.mark.parametrize("value", [-2.1, np.nan])
def test_check_bounded_raises_on_replay(value):
    x = np.full((2, 2), 2.0)
    graph, _ = capture(lambda stream, x: stream.check_bounded(x, 2.0, KeyError), x)
    graph.run()
    x[1, 1] = value
    with pytest.raises(KeyError):
        graph.run()
