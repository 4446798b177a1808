"""Pretrained CNNs are fine-tuned on Fashion-MNIST, pruned, and trained with QAT.

Each contender gets the same number of steps. Times are of the fastest file at batch 16, against
NNCF with OpenVINO on the unpruned model. Training takes hours, so its files are kept in --output.
"""

import argparse
import itertools
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import peers
import pretrained
import tensorflow as tf
from matplotlib.figure import Figure
from models import fashion_mnist
from timing import race

import kquant
from kquant.core.terminal import progress
from kquant.pruning.pipeline import Pruner
from kquant.pruning.rebuilding import Rebuilder
from kquant.pruning.selection import allowed_widths

SIZE = 72  # At 64 the last maps are 2x2, which TensorFlow's CPU kernels train on very slowly.
BATCH, CALIBRATION, RATE = 64, 128, 1e-3
QAT_IMAGES, QAT_RATE = 1280, 5e-5
TEMPERATURE = 4
FILES = ("int8", "int8.onnx", "int8.tflite")
UNPRUNED, OURS, MAGNITUDE, NARROWER = "unpruned, NNCF", "kquant.prune", "by magnitude", "narrower"


class Recipe(NamedTuple):
    images: int
    """As many as two cores train on in an hour or two."""
    speedup: float
    """What `prune` is asked for, so that the fastest file is over twice as fast as NNCF's."""
    baseline_speedup: float
    """The baselines' predicted speed-up. It leaves them a little slower than ours."""
    epochs: int = 1
    """After the fine-tuning."""
    rate: float = RATE
    unpruned_rate: float = RATE
    distils: bool = False
    """Whether the narrow models learn from the unpruned one's final logits, in place of labels."""


RECIPES = {
    "ResNet50": Recipe(6400, 2.4, 1.9),
    "MobileNetV2": Recipe(12800, 1.75, 1.55, epochs=3, rate=4e-3, unpruned_rate=2e-3, distils=True),
}


def enlarged(images, labels):
    pixels = tf.image.resize(images, (SIZE, SIZE)).numpy()
    return np.repeat((pixels - 0.286) / 0.353, 3, -1), labels


def with_new_head(name):
    source = pretrained.timm(pretrained.COMMON[name])
    body = keras.Model(source.input, source.layers[-1].input)
    resized = keras.models.clone_model(body, keras.Input((SIZE, SIZE, 3), name="image"))
    resized.set_weights(body.get_weights())
    for layer in resized.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9
    return keras.Model(resized.inputs[0], keras.layers.Dense(10, name="head")(resized.outputs[0]))


def distillation(teacher_logits, logits):
    targets = keras.ops.softmax(teacher_logits / TEMPERATURE)
    loss = keras.losses.categorical_crossentropy(targets, logits / TEMPERATURE, from_logits=True)
    return TEMPERATURE**2 * loss


def trained(model, data, peak=RATE, epochs=1):
    """`data` holds images, and either their labels or a teacher's logits."""
    steps = epochs * len(data[0]) // BATCH
    warmup = steps // 10
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=peak, warmup_steps=warmup
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss if data[1].ndim == 1 else distillation)
    model.fit(*data, batch_size=BATCH, epochs=epochs, verbose=2)
    return model


def by_magnitude(model, x, speedup):
    """The same share of each group, by the L1 norms of its filters, with no refitting."""
    pruner = Pruner(model, x, (), progress())
    channels, ladders = pruner.channels, allowed_widths(pruner.channels)
    for share in np.arange(1, 0, -0.01):
        widths = [
            min(steps, key=lambda n, full=steps[0], at=share: abs(n - at * full))
            for steps in ladders
        ]
        if pruner.latency.speedup(np.array(widths)) >= speedup:
            break
    norms = np.zeros(channels.count)
    for node in channels.readers:
        kernel = np.abs(pruner.trace.calls[node].kernel())
        np.add.at(norms, channels.units[node.output], kernel.reshape(-1, kernel.shape[-1]).sum(0))
    ranked = (group[np.argsort(-norms[group])] for group in channels.groups)
    masks = channels.masks(units[width:] for units, width in zip(ranked, widths, strict=True))
    return Rebuilder(pruner.trace, pruner.blocks, masks).model()


def with_last_steps(model, data):
    return trained(model, [part[:QAT_IMAGES] for part in data], QAT_RATE)


def build(name, seed, train, folder):
    """Each contender's files, unless `folder` has them."""

    def kept(file, make):
        if not (folder / file).exists():
            keras.utils.set_random_seed(seed)
            make().save(folder / file)
        return keras.models.load_model(folder / file, compile=False)

    def trained_further():
        copy = keras.models.load_model(folder / "tuned.keras", compile=False)
        return with_last_steps(trained(copy, train, recipe.unpruned_rate, recipe.epochs), train)

    folder.mkdir(parents=True, exist_ok=True)
    recipe, images, samples = RECIPES[name], train[0], train[0][:CALIBRATION]
    model = kept("tuned.keras", lambda: trained(with_new_head(name), train))
    unpruned = kept("unpruned.keras", trained_further)
    peers.Workshop(name, unpruned, samples, folder=folder).build(peers.NNCF)
    students = {
        OURS: lambda: kquant.prune(model, images, speedup=recipe.speedup, verbose=False),
        MAGNITUDE: lambda: by_magnitude(model, samples, recipe.baseline_speedup),
        NARROWER: lambda: trained(keras.models.clone_model(students[MAGNITUDE]()), train),
    }
    missing = [label for label in students if not (folder / label / FILES[-1]).exists()]
    lessons = train
    if missing and recipe.distils:
        lessons = images, unpruned.predict(images, BATCH, verbose=0)
    for label in missing:
        keras.utils.set_random_seed(seed)
        student = trained(students[label](), lessons, recipe.rate, recipe.epochs)
        qmodel = with_last_steps(kquant.quantize_model(student, samples), lessons)
        for file in FILES:
            qmodel.export(folder / label / file)


def measure(test, folder):
    """Each contender's top-1 and speed, both from its fastest file."""
    like = test[0][:16]
    nncf_file = folder / peers.PEERS[peers.NNCF][0]
    runs = {(UNPRUNED, "OpenVINO"): peers.in_openvino(nncf_file, like)}
    for label in (OURS, MAGNITUDE, NARROWER):
        saved_model, onnx, tflite = (folder / label / file for file in FILES)
        runs[label, "SavedModel"] = kquant.load(saved_model)
        runs[label, "OpenVINO"] = peers.in_openvino(onnx, like)
        runs[label, "LiteRT"] = peers.in_litert(tflite, like)
    times = race({key: partial(run, like) for key, run in runs.items()}, rounds=31)
    results = {}
    for label, runtime in sorted(times, key=times.get):
        if label not in results:
            logits = [runs[label, runtime](x) for x in np.split(test[0], len(test[0]) // len(like))]
            accuracy = 100 * np.mean(np.concatenate(logits).argmax(1) == test[1])
            speed = times[UNPRUNED, "OpenVINO"] / times[label, runtime]
            print(f"{folder.name}, {label} in {runtime}: {accuracy:.2f}%, {speed:.2f}x")
            results[label] = accuracy, speed
    return results


def plot(results, path):
    figure = Figure(figsize=(4.5 * len(results), 3.6), layout="constrained")
    for axes, (name, rows) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        for label, seeds in rows.items():
            accuracy, speedup = np.mean(seeds, 0)
            axes.scatter(speedup, accuracy, color="#1450a3" if OURS in label else "#8b9099")
            axes.annotate(
                label, (speedup, accuracy), (0, 6), textcoords="offset points", ha="center", size=8
            )
        axes.set(title=name, xlabel="Speed, as a multiple of NNCF with OpenVINO", ylabel="Top-1, %")
        axes.margins(0.2)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of Fashion-MNIST's .gz files")
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seeds", nargs="+", type=int, default=(0, 1, 2))
    parser.add_argument("--build-only", action="store_true", help="train, and time nothing")
    parser.add_argument("--output", type=Path, default=peers.ROOT / "build" / "pruning")
    args = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(peers.THREADS)
    (images, labels), test = fashion_mnist(args.data)

    def folder(name, seed):
        """Named after the recipe too, so that a new one reuses no file."""
        return args.output / "-".join(map(str, (name, *RECIPES[name], "seed", seed)))

    for name, seed in itertools.product(args.models, args.seeds):
        count = RECIPES[name].images
        build(name, seed, enlarged(images[:count], labels[:count]), folder(name, seed))
        keras.backend.clear_session()
    if args.build_only:
        return
    test, results = enlarged(*test), {name: defaultdict(list) for name in args.models}
    for name, rows in results.items():
        for seed in args.seeds:
            for label, pair in measure(test, folder(name, seed)).items():
                rows[label].append(pair)
        table = [[label, *(f"{x:.2f}" for x in np.mean(seeds, 0))] for label, seeds in rows.items()]
        print(peers.markdown([name, "top-1", "times NNCF's speed"], table), flush=True)
    plot(results, args.output / "pruning.png")


if __name__ == "__main__":
    main()
