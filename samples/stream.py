"""Run streaming denoisers over the test images, one row at a time, and print how clean the result is.

python samples/stream.py samples/denoiser.onnx small.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

NOISE = 0.6


def denoise(path: str, rows: np.ndarray) -> np.ndarray:
    session, state, cleaned = ort.InferenceSession(path), np.zeros((2, 1, 160), np.float32), []
    for row in rows:
        clean, state = session.run(None, {"row": row[None, None], "state": state})
        cleaned.append(clean[0, 0])
    return np.array(cleaned)


def main() -> None:
    rows = np.load(Path(__file__).with_name("test.npz"))["images"][:200].reshape(-1, 28)
    noisy = rows + NOISE * np.random.default_rng(1).random(rows.shape, np.float32)
    for path in sys.argv[1:]:
        print(f"{path}: {-10 * np.log10(np.square(denoise(path, noisy) - rows).mean()):.2f} dB PSNR")


if __name__ == "__main__":
    main()
