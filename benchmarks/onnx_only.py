"""Run an exported model on recorded calls, in a process with NumPy and ONNX Runtime alone."""

import pickle
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

if __name__ == "__main__":
    model, recording = map(Path, sys.argv[1:])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    names, results, spent = [own.name for own in session.get_outputs()], [], []
    for offered in pickle.loads(recording.read_bytes()):
        inputs = {own.name: offered[own.name] for own in session.get_inputs()}
        started = time.perf_counter()
        results.append(dict(zip(names, session.run(names, inputs), strict=True)))
        spent.append(time.perf_counter() - started)
    assert "torch" not in sys.modules
    recording.write_bytes(pickle.dumps((results, float(np.median(spent)))))
