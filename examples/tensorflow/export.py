"""Writes a `tf.function` as StableHLO, with the values that it would run on. It needs TensorFlow, and not hlocc.

python examples/tensorflow/export.py model
hlocc compile model/model.mlir -o model.hlx
hlocc run model.hlx --input model/inputs.npz --output results.npz
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf


def export(function, arguments, folder):
    """The program's parameters are the arrays among the arguments, and then those that the function captures."""
    concrete = function.get_concrete_function(*arguments)
    variables = {id(variable.handle): variable for variable in concrete.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in concrete.captured_inputs]
    passed = [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x) or isinstance(x, np.ndarray)]
    folder.mkdir(parents=True, exist_ok=True)
    # The stage "hlo" would leave out the values of large constants.
    (folder / "model.mlir").write_text(function.experimental_get_compiler_ir(*arguments)(stage="stablehlo"))
    np.savez(folder / "inputs.npz", *passed, *captured)


def training_step():
    """A classifier's step of gradient descent, on the examples that have a label."""
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input([16]), layers.Dense(32, "gelu"), layers.Dense(4)])
    optimizer = tf.keras.optimizers.SGD(0.1, momentum=0.9)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=True)
    def step(features, labels):
        features, labels = tf.boolean_mask(features, labels >= 0), tf.boolean_mask(labels, labels >= 0)
        with tf.GradientTape() as tape:
            logits = model(features)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss, tf.argmax(logits, 1)

    return step, (tf.random.normal([8, 16]), tf.constant([2, -1, 0, 2, -1, 3, 0, 2]))


if __name__ == "__main__":
    tf.keras.utils.set_random_seed(0)
    step, arguments = training_step()
    export(step, arguments, Path(sys.argv[1]))
    print("TensorFlow gives", *(result.numpy() for result in step(*arguments)))
