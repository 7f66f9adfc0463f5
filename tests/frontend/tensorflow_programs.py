"""Exports functions by the example's recipe, with TensorFlow's results. `test_tensorflow.py` runs it."""

import runpy
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/tensorflow/export.py")
tf.keras.utils.set_random_seed(0)
TABLE = tf.random.normal([300, 3])  # captured, as a variable is
WEIGHTS, CALLS = tf.Variable(tf.random.normal([3, 3])), tf.Variable(0)
LSTM = tf.keras.layers.LSTM(4)
LSTM.build((None, None, 3))
LARGE_CONSTANT = np.arange(900, dtype=np.float32).reshape(300, 3)


def positive(x, rows=None):
    return tf.boolean_mask(x if rows is None else rows, x > 0)


def captures(x, rows):
    CALLS.assign_add(1)
    return (TABLE + LARGE_CONSTANT) @ WEIGHTS + x[:3], rows


def statistics(x, rows):
    chosen = positive(x, rows)
    return tf.nn.moments(chosen, [0]), tf.reduce_max(chosen), tf.argmin(positive(x)), tf.nn.softmax(chosen, 0)


def orders(x, rows):
    chosen = positive(x)
    return tf.sort(chosen), tf.argsort(chosen), tf.cumsum(chosen, reverse=True), tf.unique(tf.round(x))


def layouts(x, rows):
    chosen = positive(x, rows)
    return (
        tf.reshape(tf.transpose(chosen), [-1]),
        tf.concat([chosen, rows, positive(-x, rows)], 0),
        tf.pad(chosen, [[1, 2], [0, 1]]),
        tf.reverse(chosen, [0])[1:],
        tf.tile(positive(x), [2]),
        tf.where(rows > 0),
        tf.range(tf.size(chosen)),
    )


def products(x, rows):
    chosen = positive(x, rows)
    return (
        chosen @ WEIGHTS,
        tf.matmul(chosen, chosen, transpose_a=True),
        tf.matmul(chosen, chosen, transpose_b=True),
    )


def broadcasts(x, rows):
    return positive(x) + tf.boolean_mask(x, x == tf.reduce_max(x)), positive(x)[:, None] * positive(-x)


def control_flow(x, rows):
    y = positive(x)
    for _ in tf.range(3):
        y = y * 2 - tf.reduce_mean(y)
    return tf.cond(x[0] > 0, lambda: y, lambda: positive(-x))


def gradients(x, rows):
    with tf.GradientTape() as tape:
        tape.watch(rows)
        loss = tf.reduce_mean(tf.tanh(positive(x, rows) @ WEIGHTS))
    return tape.gradient(loss, [rows, WEIGHTS], unconnected_gradients="zero")


def segments(x, rows):
    ids = tf.cast(tf.abs(positive(x)) * 2, tf.int32)
    return tf.math.unsorted_segment_sum(positive(x, rows), ids, 4)


def recurrence(x, rows):
    return LSTM(tf.stack([positive(x, rows), -positive(x, rows)], 1))


def write(function, arguments, folder):
    EXAMPLE["export"](function, arguments, folder)
    (folder / "model.hlo").write_text(function.experimental_get_compiler_ir(*arguments)(stage="hlo"))
    np.savez(folder / "results.npz", *map(tf.convert_to_tensor, tf.nest.flatten(function(*arguments))))
    EXAMPLE["export"](function, arguments, folder / "after")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    write(*EXAMPLE["training_step"](), root / "training_step")
    for name in sys.argv[2:]:
        compiled = tf.function(globals()[name], jit_compile=True)
        for sign in (1, -1):
            x = tf.constant([0.3, -1, 1.2, -0.5, 0.9, 1.7, -2, 0.2]) * sign
            write(compiled, (x, tf.random.normal([8, 3])), root / f"{name}{sign:+}")
