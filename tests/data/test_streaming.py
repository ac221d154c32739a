import numpy as np
import pytest
from cells import rolled
from graphs import decaying, model

from hssvd_onnx import UsageError, optimize, verify

SEQUENCES = {"x": np.random.default_rng(0).standard_normal((40, 30, 32), np.float32)}


def accumulator(gain, state="state", update="stateN"):
    return model(
        f"""(float[1, 32] x, float[1, 32] {state}) => (float[1, 32] features, float[1, 32] {update}) {{
            p = MatMul(x, w) kept = Mul({state}, gain) {update} = Add(p, kept) features = Tanh({update}) }}""",
        w=decaying(np.random.default_rng(0), 32, 32, 0.6),
        gain=gain,
    )


def test_each_model_feeds_back_its_own_states_so_errors_compound():
    original, leaky = accumulator(1.0), accumulator(0.97)
    fed_back = verify(original, leaky, SEQUENCES)
    states = np.cumsum(SEQUENCES["x"], 1) @ decaying(np.random.default_rng(0), 32, 32, 0.6)
    steps = {"x": SEQUENCES["x"].reshape(-1, 32), "state": states.reshape(-1, 32)}
    assert fed_back.held_out < 15
    assert fed_back.outputs[0].drift > 20 * verify(original, leaky, steps).outputs[0].drift


@pytest.mark.parametrize(
    ("names", "states"), [(("h_in", "h_out"), {}), (("h0", "hn"), {}), (("memory", "carry"), {"carry": "memory"})]
)
def test_a_streaming_model_shrinks_and_keeps_its_states(names, states):
    original = accumulator(0.9, *names)
    result, report = optimize(original, SEQUENCES, size=0.6, states=states)
    assert (result.graph.input, result.graph.output) == (original.graph.input, original.graph.output)
    assert report.after.parameters <= 0.6 * report.before.parameters
    assert max(output.drift for output in report.outputs) < 0.01


def test_a_state_must_exist():
    with pytest.raises(UsageError, match="--state"):
        optimize(accumulator(1.0), SEQUENCES, states={"stateN": "missing"})


def test_an_error_that_takes_longer_than_a_sequence_to_build_up_is_seen():
    ramp = {"x": 0.002 + 0.001 * SEQUENCES["x"]}
    original, leaky = accumulator(1.0), accumulator(0.999)
    alone = np.mean([np.square(rolled(original, x[:, None]) - rolled(leaky, x[:, None])).mean() for x in ramp["x"]])
    spread = np.concatenate([rolled(original, x[:, None]) for x in ramp["x"]]).var(0).mean()
    assert verify(original, leaky, ramp, output_kinds={"features": "features"}).outputs[0].drift > 20 * alone / spread
