"""Print the accuracy of models on the labelled Fashion-MNIST slice: `python samples/score.py MODEL...`"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

test = np.load(Path(__file__).with_name("test.npz"))
for path in sys.argv[1:]:
    (logits,) = ort.InferenceSession(path).run(None, {"images": test["images"]})
    print(f"{path}: {100 * (logits.argmax(1) == test['labels']).mean():.1f}%")
