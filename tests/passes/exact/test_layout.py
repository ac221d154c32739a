import numpy as np
import pytest
from graphs import assert_same, feeds, model, ops

from hssvd_onnx import passes

STACKED = """(float[{0}, 2, 8, 2] state) => (float[{0}, 8] y, float[{0}, 2, 8, 1] stacked) {{
    first = Slice(state, zeros, ones, axes) second = Slice(state, ones, twos, axes)
    h = Squeeze(first, axes) c = Squeeze(second, axes) y = Mul(h, c) z = Add(h, c)
    a = Unsqueeze(y, axes) b = Unsqueeze(z, axes) stacked = Concat<axis=1>(b, a) }}"""


def stacked(batch):
    return model(STACKED.format(batch), zeros=[0, 0], ones=[1, 1], twos=[2, 2], axes=[1, 3])


def test_slices_of_a_state_become_one_gather_each():
    result = passes.simplify_layout(stacked(1))
    assert_same(stacked(1), result, feeds(1, state=(1, 2, 8, 2))[0], 0)
    assert (ops(result).count("GatherElements"), ops(result).count("Slice")) == (2, 0)


def test_an_npu_gets_no_gather_and_a_free_batch_stays_free():
    assert "GatherElements" not in ops(passes.simplify_layout(stacked(1), target="rk3588"))
    assert_same(stacked("N"), passes.simplify_layout(stacked("N")), feeds(1, state=(3, 2, 8, 2))[0], 0)


@pytest.mark.parametrize("seed", range(20))
def test_any_run_of_moves_gives_the_same_values_in_no_more_nodes(seed):
    rng, shapes, body, constants = np.random.default_rng(seed), {"x": (2, 1, 6), "n": (2, 1, 6)}, ["n = Neg(x)"], {}
    for index in range(8):
        source = rng.choice(list(shapes)[-2:])
        shape, axis, name = shapes[source], int(rng.integers(3)), f"t{index}"
        order, pads = rng.permutation(3), np.eye(6, dtype=int)[axis]
        constants |= {f"s{index}": np.array(shape)[order], f"p{index}": pads, f"a{index}": [axis]}
        text, value = [
            (f"Transpose<perm={order.tolist()}>({source})", np.empty(shape).transpose(order)),
            (f"Reshape({source}, s{index})", np.empty(np.array(shape)[order])),
            (f"Pad({source}, p{index})", np.empty(shape + pads[:3])),
            (f"Concat<axis={axis}>({source}, {source})", np.concatenate([np.empty(shape)] * 2, axis)),
            (f"Slice({source}, zero, end, a{index}, two)", np.empty(shape).take(range(0, shape[axis], 2), axis)),
        ][rng.integers(5)]
        body.append(f"{name} = {text}")
        shapes[name] = value.shape
    original = model(
        f"(float[2, 1, 6] x) => (float[?, ?, ?] t7, float[?, ?, ?] y) {{ {' '.join(body)} y = Abs(t4) }}",
        zero=[0],
        end=[999],
        two=[2],
        **constants,
    )
    result = passes.simplify_layout.run(original)
    assert not result.undone
    assert len(ops(result.model)) <= len(ops(original)) + 2
    assert_same(original, result.model, feeds(1, x=(2, 1, 6))[0], 0)


@pytest.mark.parametrize("opset", [11, 17])
def test_short_convolutions_run_as_maps_of_one_row(opset):
    original = model(
        """(float[N, 64, ?] x) => (float[N, 64, ?] y) {
            a = Conv<pads=[2, 1], dilations=[2]>(x, u) r = Relu(a) y = Conv<strides=[2], pads=[1, 1]>(r, v) }""",
        opset,
        u=(128, 64, 3),
        v=(64, 128, 3),
    )
    result = passes.lift_convolutions(original, input_shapes={"x": (1, 64, 6)})
    assert ops(result) == ["Unsqueeze", "Conv", "Relu", "Conv", "Squeeze"]
    assert_same(original, result, feeds(1, x=(2, 64, 11))[0])
    assert not passes.lift_convolutions.run(original, input_shapes={"x": (1, 64, 60)}).changed
