"""Rescaling and centring a chain's bottlenecks, which changes nothing but how it rounds."""

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.linalg.forms import Chain, apply


def balanced(chain: Chain, patches: Array | None = None) -> Chain:
    """Share each bottleneck channel's size equally between its values and the weights that read it.

    An int8 tensor has one scale, and so has each row of a weight, so a wide spread in either loses the small channels.
    The size of a channel's values is measured on centred `patches`, or else taken from the weights that write it.
    """
    chain = list(chain)
    for index in range(len(chain) - 1):
        writer, reader = chain[index], chain[index + 1]
        values = writer.T if patches is None else apply(chain[: index + 1], patches).reshape(-1, len(writer))
        spread, weight = (
            np.linalg.norm(x.astype(np.float64), axis=0) for x in (values, reader.reshape(-1, len(writer)))
        )
        live = (spread > 0) & (weight > 0)
        scale = np.sqrt(np.divide(weight, spread, out=np.ones_like(weight), where=live))
        # One more common factor gives both weights the same size, whatever the units of the patches.
        sizes = np.linalg.norm(weight / scale), np.linalg.norm(writer * scale[:, None])
        scale = (scale * (np.sqrt(sizes[0] / sizes[1]) if all(sizes) else 1)).astype(writer.dtype)
        chain[index] = writer * scale[:, None]
        chain[index + 1] = (reader.reshape(-1, len(writer)) / scale).reshape(reader.shape)
    return chain


def centred(chain: Chain, bias: Array, mean: Array) -> tuple[Array, Array]:
    """Biases for the last two factors that give the last bottleneck a mean of zero. The last factor must not pad."""
    centre = apply(chain[:-1], mean[None]).reshape(-1, len(chain[-2])).mean(0)
    return -centre, bias + chain[-1].reshape(len(bias), -1, len(centre)).sum(1) @ centre
