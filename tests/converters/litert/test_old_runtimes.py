"""Our files in an old LiteRT and in the one for microcontrollers, each installed by itself."""

import subprocess
import venv

import models
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, quantized

pytestmark = pytest.mark.sweep

OLD = """
import sys, numpy as np
from tflite_runtime.interpreter import Interpreter
run = Interpreter(sys.argv[1]).get_signature_runner()
(y,) = run(x=np.load(sys.argv[2])).values()
np.save(sys.argv[3], y)
"""

MICRO = """
import sys, numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter
model = Interpreter.from_file(sys.argv[1], arena_size=1 << 23)
x = model.get_input_details(0)["quantization_parameters"]
y = model.get_output_details(0)["quantization_parameters"]
steps = np.rint(np.load(sys.argv[2]) / x["scales"]) + x["zero_points"]
model.set_input(steps.clip(-128, 127).astype("int8"), 0)
model.invoke()
np.save(sys.argv[3], (model.get_output(0) - y["zero_points"]) * y["scales"])
"""


@pytest.mark.parametrize(
    ("packages", "script", "integer_io"),
    [(["tflite-runtime==2.14.0", "numpy<2"], OLD, False), (["tflite-micro"], MICRO, True)],
    ids=["2.14", "micro"],
)
def test_files_run_right(packages, script, integer_io, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python, files = (
        tmp_path / "env/bin/python",
        [tmp_path / n for n in ("m.tflite", "x.npy", "y.npy")],
    )
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    for model in (models.mnist_net(), models.mlp(), models.audio_net(512, 16), models.unet(16, 8)):
        x = models.samples(model, 32)
        signature = [tf.TensorSpec((8, *x.shape[1:]), name="x")]
        qmodel = quantized(model, x, force_int8=True)
        qmodel.export(files[0], input_signature=signature, integer_io=integer_io)
        np.save(files[1], x[:8])
        subprocess.run([python, "-c", script, *files], check=True)
        assert_close(model(x[:8]), np.load(files[2]), 15)
