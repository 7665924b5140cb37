"""A tower's work is divided into stages only where a bucket is complete, and waits for no other tower."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import towers
from tests.support.gpu_compiler import recorded_programs
from tests.support.graphs import before, compiled, names_inside, of_tower, ops_of, types_in
from tests.support.reference import assert_close, cpus
from tests.support.running_gpus import GPUS, on_gpus
from tests.support.twins import normal, training
from towers.compat.tensorflow.xla import obstacle

X = normal(6, 3, 4)
ENTRY_POINTS = pytest.mark.parametrize("entry_point", ["tower_fn", "function"])


def stepping(entry_point, model, loss, x=X, **options):
    """A function that makes one step, and returns the loss."""
    options = {"devices": cpus(2), "seed": 1} | options
    if entry_point == "function":
        step = towers.function(training(model, lambda model, x: tf.reduce_mean(loss(model, x)))[0], **options)
        return lambda: step(x)
    function, optimizer = towers.tower_fn(lambda x: loss(model, x), **options), keras.optimizers.SGD(0.05, 0.5)
    return lambda: function.step(optimizer, x).loss


def plain(model, x):
    return model(x, training=True) ** 2


def noisy(model, x):
    hidden = tf.nn.dropout(model(x + tf.random.normal(x.shape), training=True), 0.2)
    return (hidden + tf.random.truncated_normal(hidden.shape)) ** 2


def checked(model, x):
    tf.debugging.assert_less(x, 100.0)
    hidden = tf.debugging.check_numerics(model.layers[0](x), "hidden")
    tf.Assert(tf.reduce_max(hidden) < 100, [hidden])
    return model.layers[1](hidden) ** 2


def mapped(model, x):
    steps = tf.map_fn(lambda step: tf.nn.dropout(step, 0.2), tf.transpose(model(x), [1, 0, 2]))
    return tf.transpose(steps, [1, 0, 2]) ** 2


CASES = {
    "dropouts": (
        lambda: [make() for _ in range(12) for make in (lambda: layers.Dense(4), lambda: layers.Dropout(0.1))],
        noisy,
    ),
    "assertions": (lambda: [layers.Dense(4), layers.Dense(2)], checked),
    "recurrent": (lambda: [layers.Dense(4), layers.LSTM(3, use_cudnn=False, dropout=0.1)], plain),
    "map_fn": (lambda: [layers.Dense(4)], mapped),
}


def built(case):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(X.shape[1:]), *CASES[case][0]()]), CASES[case][1]


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["function", "tower_fn"])
@pytest.mark.parametrize("case", CASES)
def test_xla_gets_a_tower_in_one_piece_and_changes_no_draw(case, entry_point):
    outcomes = []
    for xla in (False, True):
        model, loss = built(case)
        step = stepping(entry_point, model, loss, xla=xla)
        outcomes.append(([step() for _ in range(3)], model.get_weights()))
    assert_close(*outcomes, 1e-4)
    assert case != "recurrent" or tf.function(step, autograph=False)() < outcomes[0][0][0]
    stages = compiled(of_tower(ops_of(step), 1))
    assert len(stages) == 1 and "MatMul" in " ".join(types_in(stages))


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("entry_point", "case", "micro_batches"),
    [
        ("tower_fn", "recurrent", 2),
        ("tower_fn", "assertions", 2),
        ("tower_fn", "assertions", 1),
        ("tower_fn", "map_fn", 1),
        ("function", "recurrent", 2),
        ("function", "assertions", 1),
        ("function", "map_fn", 1),
    ],
)
@on_gpus
def test_towers_run_side_by_side(entry_point, case, micro_batches):
    step = stepping(
        entry_point, *built(case), devices=GPUS[:2], micro_batches=micro_batches, variable_mode="replicated"
    )
    step()
    ops = ops_of(step)
    assert of_tower(ops, 0) and "MatMul" in " ".join(types_in(of_tower(ops, 1)))
    assert all(before(op).isdisjoint(of_tower(ops, 0)) for op in of_tower(ops, 1))
    if micro_batches == 1:
        products = [op for op in of_tower(ops, 1) if "MatMul" in " ".join(types_in([op]))]
        assert all(types_in(before(op)).isdisjoint({"Assert", "CheckNumerics"}) for op in products)


def wide():
    return keras.Sequential([keras.Input((4,)), layers.Dense(1024, name="first"), *(layers.Dense(1024) for _ in "abc")])


def assert_first_bucket_leaves_early(ops):
    last = [op for op in ops if any(name.startswith("gradient") and "/first" in name for name in names_inside(op))]
    sums = [op for op in ops if op.type in ("AddN", "Add", "AddV2") and op.name.startswith("reduce/")]
    early = [op for op in sums if before(op).isdisjoint(last)]
    assert last and len(early) < len(sums) and max(op.outputs[0].shape.num_elements() for op in early) > 1e5


@pytest.mark.quick(1)
@ENTRY_POINTS
@on_gpus
def test_the_first_bucket_leaves_before_the_first_layers_gradient(entry_point):
    step = stepping(entry_point, wide(), plain, X[:, 0], devices=GPUS, variable_mode="replicated")
    step()
    assert_first_bucket_leaves_early(ops_of(step))


@ENTRY_POINTS
def test_the_first_bucket_leaves_early_under_xla(entry_point):
    model = wide()
    ops = ops_of(stepping(entry_point, model, plain, X[:, 0], xla=True))
    assert len(compiled(of_tower(ops, 0))) > 1
    assert_first_bucket_leaves_early(ops)


@pytest.mark.parametrize("xla", [False, True])
def test_a_loops_gradient_in_a_session(xla):
    with tf.Graph().as_default():
        w = tf.compat.v1.Variable(2.0, use_resource=True)
        function = towers.tower_fn(lambda x: tf.map_fn(lambda row: w * row, x), devices=cpus(2), xla=xla)
        ((gradient, _),) = function.gradients(tf.constant(X)).gradients
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(tf.compat.v1.global_variables_initializer())
            assert_close(session.run(gradient), X.mean())


def test_all_towers_get_one_program_whatever_their_place_in_the_batch(as_gpu):
    """Dropout draws by the shard's offset, and a mask of the global batch is sliced by it."""

    @towers.function(devices=cpus(3), seed=0)
    def step(x):
        return tf.nn.dropout(x, 0.5) @ tf.ones([4, 4]) * tf.range(6.0)[:, None]

    with recorded_programs() as programs:
        step(tf.ones([6, 4]))
    (program,) = programs
    assert any(item.dtype == tf.int32 for item in program.arguments)
    specs = [tf.TensorSpec(item.shape, item.dtype) for item in program.arguments]
    assert obstacle(program.function, specs, "GPU") is None  # It needs no argument as a constant.
