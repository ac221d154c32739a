import re

import numpy as np
import pytest
from cells import INPUTS, STEPS, WIDTH, weights
from graphs import assert_same, feeds, model, ops

from hssvd_onnx import inspect, passes

SPELLED = [name for name in STEPS if "native" not in name]


def looped(spelling, index="time", steps="T", count="Gather(shape, first)"):
    """As Keras exports it, with a counter of its own."""
    is_lstm, step = "lstm" in spelling, STEPS[spelling]
    memory = [", float[?, ?] c", ", float[?, ?] c2", ", start", ", memory"] if is_lstm else [""] * 4
    return model(
        f"""(float[{steps}, N, {INPUTS}] frames, float[N, {WIDTH}] start) => (float[?, ?, ?] every, float[?, ?] last) {{
            shape = Shape(frames) count = {count}
            [loop] end, last{memory[3]}, every = Loop<body =
                step (int64 trip, bool go, int64 time, float[?, ?] h{memory[0]})
                => (bool again, int64 later, float[?, ?] h2{memory[1]}, float[?, ?] seen) {{
                back = Sub(count, time) mirrored = Sub(back, tick) x = Gather(frames, {index}) {step}
                seen = Identity(h2) later = Add(time, tick) again = Less(later, count)
            }}>(count, always, first, start{memory[2]}) }}""",
        **weights(step),
        first=0,
        tick=1,
        six=6,
        always=True,
    )


def written_out(spelling, steps=4):
    own, body = weights(STEPS[spelling]), []
    for time in range(steps):
        names = {"h": f"h2_{time - 1}" if time else "start", "c": f"c2_{time - 1}" if time else "start"}
        text = f"x = Gather(frames, t{time}) {STEPS[spelling]}"
        kept = {*own, "frames", "axis", f"t{time}"}
        for word in set(re.findall(r"\b[a-z]\w*", text)) - kept:
            text = re.sub(rf"\b{word}\b", names.get(word, f"{word}_{time}"), text)
        body.append(text)
    return model(
        f"""(float[{steps}, N, {INPUTS}] frames, float[N, {WIDTH}] start) => (float[?, ?] y) {{
            {" ".join(body)} y = Add(h2_1, h2_{steps - 1}) }}""",
        **own,
        **{f"t{time}": time for time in range(steps)},
    )


@pytest.mark.parametrize("spelling", SPELLED)
@pytest.mark.parametrize("make", [looped, written_out])
def test_steps_become_one_native_cell(make, spelling):
    original = make(spelling)
    result = passes.roll_cells(original, input_shapes={"frames": (4, 2, INPUTS)})
    assert ops(result).count("LSTM" if "lstm" in spelling else "GRU") == 1
    assert not {"Loop", "Sigmoid"} & set(ops(result))
    assert_same(original, result, feeds(1, frames=(7 if make is looped else 4, 3, INPUTS), start=(3, WIDTH))[0])


def test_steps_that_start_from_zeros_of_the_batchs_size_become_one_cell():
    original = written_out("keras lstm")
    zeros = model(
        """(float[4, N, 24] frames) => (float[?, ?] start) {
            batch = Shape<start=1, end=2>(frames) size = Concat<axis=0>(batch, width) start = Expand(nought, size) }""",
        width=[WIDTH],
        nought=0.0,
    )
    del original.graph.input[1]
    zeros.graph.ClearField("input")
    zeros.graph.ClearField("output")
    zeros.graph.MergeFrom(original.graph)
    result = passes.roll_cells(zeros, input_shapes={"frames": (4, 2, INPUTS)})
    assert "MatMul" not in ops(result)
    assert_same(zeros, result, feeds(1, frames=(4, 3, INPUTS))[0])


def test_a_loop_that_runs_backwards_stays():
    assert "Loop" in ops(passes.roll_cells(looped("keras lstm", "mirrored"), input_shapes={"frames": (4, 2, INPUTS)}))


def test_a_loop_that_may_stop_before_its_sequence_does_stays():
    result = passes.roll_cells.run(looped("keras lstm", count="Identity(six)"), input_shapes={"frames": (6, 2, INPUTS)})
    assert "number of steps" in result.skipped["loop"]
    fixed = looped("keras lstm", steps=6, count="Identity(six)")
    assert passes.roll_cells.run(fixed, input_shapes={"frames": (6, 2, INPUTS)}).changed == ["loop"]


def test_the_products_in_a_loop_are_counted():
    found = inspect(looped("keras lstm"), input_shapes={"frames": (5, 2, INPUTS)})
    assert found.totals.macs == np.prod([5, 2, INPUTS + WIDTH, 4 * WIDTH])
    assert all("inside the Loop loop" in layer.reason for layer in found.layers)
