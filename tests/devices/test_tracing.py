import functools
import inspect
import threading

import pytest
import tensorflow as tf

import towers

v1 = tf.compat.v1


def library_code(x):
    with tf.device("/cpu:2"):
        return tf.matmul(x, x)


def users_code(x):
    with tf.device("cpu:1"):
        return library_code(tf.exp(x))


def in_session(fn):
    def run(x):
        value = x.numpy()
        with tf.Graph().as_default(), v1.Session() as session:
            feed = v1.placeholder(tf.float32, [2, 2])
            return session.run(fn(feed), {feed: value})

    return run


def scope_of(fn, device, mode):
    """In a tf.function only the line of the op is known, which is the next one."""
    line = inspect.getsourcelines(fn)[1] + 1
    where = f" at test_tracing.py:{line}"
    if mode is tf.function:
        where = f" around test_tracing.py:{line + 1}" if fn is library_code else ""
    return f"tf.device('/device:{device}'){where}"


@pytest.fixture(params=[lambda fn: fn, tf.function, in_session], ids=["eager", "function", "session"])
def mode(request):
    return request.param


def test_a_trace_names_the_scope_that_overrode_another(mode):
    fn, x = mode(users_code), tf.eye(2)
    reference = fn(x)  # TensorFlow's own log is silent about a function that has run before.
    for _ in range(2):
        trace = towers.trace_placement(fn, x)
        found = {op.type.removeprefix("_Mkl").removeprefix("Native"): op for op in trace.ops}
        assert (found["Exp"].device, found["Exp"].note) == ("/device:CPU:1", "")
        assert found["MatMul"].device == "/device:CPU:2"
        inner, outer = scope_of(library_code, "CPU:2", mode), scope_of(users_code, "CPU:1", mode)
        assert found["MatMul"].note == f"{inner} overrode {outer}"
        tf.debugging.assert_equal(trace.result, reference)


def test_strict_names_the_op_and_the_scope(mode):
    with pytest.raises(towers.TowersError, match="MatMul") as caught, towers.strict_device("CPU:1"):
        mode(users_code)(tf.eye(2))
    assert f"not on /device:CPU:1: {scope_of(library_code, 'CPU:2', mode)} overrides it" in str(caught.value)


def test_a_trace_prints_by_device(request):
    # Soft placement starts off in a process whose first op was made in a graph.
    request.addfinalizer(functools.partial(tf.config.set_soft_device_placement, tf.config.get_soft_device_placement()))
    tf.config.set_soft_device_placement(True)

    def work(x):
        with tf.device("/cpu:3"):
            x = tf.exp(tf.exp(x))
        with tf.device("/gpu:0"):
            return tf.sin(x)

    assert str(towers.trace_placement(work, tf.ones(2))).splitlines() == [
        "/device:CPU:0",
        "  Sin: not on /device:GPU:0, because there is no such device, and soft placement hid that",
        "/device:CPU:3",
        "  Exp x2",
    ]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_function_follows_the_device_of_each_call(jit_compile):
    fn, x = tf.function(lambda x: tf.exp(x), jit_compile=jit_compile, autograph=False), tf.ones(2)
    for device in ("/device:CPU:1", "/device:CPU:2", "/device:CPU:1"):
        with towers.strict_device(device):
            assert list(towers.trace_placement(fn, x).devices) == [device]


def test_an_outer_scope_around_a_nested_function_is_seen():
    inner = tf.function(library_code)

    @tf.function(autograph=False)
    def outer(x):
        with tf.device("/cpu:1"):
            return inner(x)

    assert "overrode tf.device('/device:CPU:1')" in str(towers.trace_placement(outer, tf.eye(2)))


@pytest.mark.parametrize("wrap", [lambda fn: fn, tf.function(autograph=False)], ids=["eager", "function"])
def test_a_variable_elsewhere_may_be_read_but_not_updated(wrap):
    variable = tf.Variable([1.0])
    with towers.strict_device("/cpu:1"):
        assert wrap(lambda: tf.exp(variable))().device.endswith("CPU:1")
        with pytest.raises(towers.TowersError, match=r"AssignAddVariableOp ran on /device:CPU:0.*beside the variable"):
            wrap(lambda: variable.assign_add([1.0]))()


def test_a_function_is_refused_before_it_changes_anything():
    with tf.device("/cpu:1"):
        calls = tf.Variable(0.0)
    fn = tf.function(lambda: (calls.assign_add(1.0), library_code(tf.eye(2))), autograph=False)
    with pytest.raises(towers.TowersError, match="would run on /device:CPU:2"), towers.strict_device("/cpu:1"):
        fn()
    assert calls.numpy() == 0


def test_strict_works_while_a_graph_is_built():
    with tf.Graph().as_default(), towers.strict_device("/cpu:1"):
        assert tf.exp(1.0).device == "/device:CPU:1"
        with pytest.raises(towers.TowersError, match="would run on /device:CPU:2"):
            library_code(tf.eye(2))


def test_clearing_the_scope_is_an_override():
    with pytest.raises(towers.TowersError, match=r"tf.device\(None\)"), towers.strict_device("cpu:1"), tf.device(None):
        tf.exp(1.0)


def test_strict_refuses_a_missing_device():
    with pytest.raises(towers.TowersError, match="There is no /device:GPU:0"), towers.strict_device("/gpu:0"):
        pass


def test_other_threads_and_later_code_are_left_alone():
    run, results = v1.Session.run, []
    with towers.strict_device("/cpu:1"):
        thread = threading.Thread(target=lambda: results.append(library_code(tf.eye(2))))
        thread.start()
        thread.join()
    assert results[0].device.endswith("CPU:2")
    assert v1.Session.run is run
    assert library_code(tf.eye(2)).device.endswith("CPU:2")
