"""The reference models at the default settings of GPUs: they train as on one device, and compile for an H100."""

import contextlib
import subprocess
import sys

import keras
import pytest
import tensorflow as tf

import towers
from tests.support import function_models, reference
from tests.support.cudnn import standing_in_for_cudnn
from tests.support.gpu_compiler import compiles_something, recorded_programs
from tests.support.reference import assert_close, assert_replicas_equal, cpus
from tests.support.twins import integers, normal, training
from towers.check.exactness import MODELS
from towers.compat.tensorflow.graphs import op_types

pytestmark = pytest.mark.usefixtures("as_gpu")
FUNCTION_MODELS = function_models.MODELS | {
    "text": (function_models.with_text, function_models.classifying, function_models.sentences)
}


def quick(names, *chosen):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in chosen)) for name in names]


def built(make):
    keras.utils.set_random_seed(0)
    return make()


def assert_compiled_for_an_h100(programs):
    assert any("MatMul" in kind for program in programs for kind in op_types(program.function.graph))
    assert sum(program.compiled("H100").kernels for program in programs) > 0


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", quick(FUNCTION_MODELS, "cudnn", "strings"))
def test_a_model_under_function(name):
    make, loss, batch = FUNCTION_MODELS[name]
    first, *others = (batch(9, seed) for seed in range(3))
    keras.utils.set_random_seed(0)
    plain, plain_state = training(make(), loss)
    expected = [tf.function(plain)(*each) for each in (first, *others)]

    keras.utils.set_random_seed(0)
    with standing_in_for_cudnn() if name == "cudnn" else contextlib.nullcontext() as replaced:
        step, state = training(make(), loss)
        # Keras marks the layers of these as not for XLA, which `auto` obeys.
        step = towers.function(step, devices=cpus(3), xla=name in ("cudnn", "strings", "text") or "auto")
        with recorded_programs() as programs:
            losses = [step(*first)]
    assert not compiles_something(lambda: losses.extend(step(*each) for each in others))

    assert_close((losses, state()), (expected, plain_state()), function_models.tolerance_of(name))
    assert step.tuning == {"xla": True, "packed": True}
    assert assert_replicas_equal(step.variables) == {"CPU:1", "CPU:2"}
    assert name != "cudnn" or set(replaced) == {("CudnnRNNV3", 3), ("CudnnRNNBackpropV3", 3)}
    assert_compiled_for_an_h100(programs)


@pytest.mark.parametrize("name", quick(reference.MODELS, "slim-convolutional"))
def test_a_reference_model_under_tower_fn(name):
    model, variables = reference.MODELS[name].build()
    for variable, value in zip(variables, reference.initial_weights(variables), strict=True):
        variable.assign(value)
    function = towers.tower_fn(lambda x, y: reference.cross_entropy(model, x, y), devices=cpus(3))
    with recorded_programs() as programs:
        loss = function.step(keras.optimizers.SGD(0.5), *reference.MODELS[name].batch(8)).loss
    assert_close((loss, variables), reference.one_device(name, 8, 0.5))
    assert_compiled_for_an_h100(programs)


@pytest.mark.parametrize(
    ("name", "option", "is_open"),
    [
        ("strings", True, True),
        ("masked", "auto", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("strings", True, False), ("strings", "auto", False), ("masked", True, True)]
        ),
    ],
)
def test_a_checks_model_under_parallelize(name, option, is_open):
    shape = (16, 6) if name == "strings" else (16, 6, 8)
    x = integers(50, *shape).astype(bytes).astype(object) if name == "strings" else normal(*shape)
    data = tf.data.Dataset.from_tensor_slices((x, normal(16, 1))).batch(4, drop_remainder=not is_open)
    plain, model = (built(lambda: keras.Sequential([*MODELS[name](), keras.layers.Dense(1)])) for _ in range(2))
    plain.compile("sgd", "mse", jit_compile=False)
    plain.fit(data, verbose=0, shuffle=False)
    towers.parallelize(model, cpus(2), xla=option).compile("sgd", "mse")
    with recorded_programs() as programs:
        model.fit(data.take(1), verbose=0, shuffle=False)
    assert not compiles_something(lambda: model.fit(data.skip(1), verbose=0, shuffle=False))
    assert_close(model.get_weights(), plain.get_weights())
    assert bool(programs) == ((name, option) != ("strings", "auto"))


@pytest.mark.slow
def test_a_child_process_makes_the_same_choices():
    code = (
        "import keras; from towers.core.options import StepOptions; model = keras.Sequential(); model.compile();"
        "print(StepOptions().mode_on(['/cpu:0', '/cpu:1']), model.jit_compile)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "replicated True\n"
