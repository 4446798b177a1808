"""Runs a TensorFlow export in a session of its own. All use of private TensorFlow is here.

TensorFlow caches oneDNN kernels on the thread that ran them, and XLA programs on the device. Eager
execution shares both with the whole process, so there they would outlive the model.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from kquant.converters.onednn.kernels import require_kernels
from kquant.interface import Runner

Session = tf.compat.v1.Session


def new_session() -> Session:
    require_kernels()
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": 0},
        use_per_session_threads=True,
        inter_op_parallelism_threads=tf.config.threading.get_inter_op_parallelism_threads(),
    )
    rewriting = config.graph_options.rewrite_options
    rewriting.meta_optimizer_iterations = rewriting.ONE  # A second round only takes time.
    return Session(graph=tf.Graph(), config=config)


def load_signature(session: Session, folder: str, name: str) -> SignatureDef:
    """Load a SavedModel into `session`. The public function for this logs that it is deprecated."""
    return SavedModelLoader(folder).load(session, [tf.saved_model.SERVING]).signature_def[name]


def runner(session: Session, feeds: Sequence[str], fetches: Sequence[str]) -> Runner:
    """Calls skip `Session.run`, whose Python costs more than a small model."""
    options = CallableOptions(feed=feeds, fetch=fetches)
    with ThreadPoolExecutor(1) as passing_thread:  # Folding the CPU test runs a kernel too.
        run = passing_thread.submit(session._make_callable_from_options, options).result()
    return lambda inputs: run(*inputs)
