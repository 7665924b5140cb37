"""The networks of `tf_slim.nets`, each with its arg scope and the pixels that its published weights expect."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from towers.compat.slim.repair import load_slim
from towers.data.images import Pixels
from towers.errors import TowersError, did_you_mean

_CENTRED = {"scale": 2 / 255, "offset": (-1.0,)}
_MEAN_SUBTRACTED = {"scale": 1.0, "offset": (-123.68, -116.78, -103.94)}


@dataclasses.dataclass(frozen=True)
class SlimNet:
    module: str
    arg_scope: str
    pixels: Pixels


def _net(module: str, arg_scope: str, size: int, scaling: dict[str, Any]) -> SlimNet:
    return SlimNet(module, arg_scope, Pixels((size, size), **scaling))


SLIM_NETS = {
    "slim/alexnet_v2": _net("alexnet", "alexnet_v2_arg_scope", 224, _MEAN_SUBTRACTED),
    "slim/overfeat": _net("overfeat", "overfeat_arg_scope", 231, _MEAN_SUBTRACTED),
    **{f"slim/vgg_{kind}": _net("vgg", "vgg_arg_scope", 224, _MEAN_SUBTRACTED) for kind in ("a", 16, 19)},
    **{
        f"slim/inception_v{version}": _net(f"inception_v{version}", f"inception_v{version}_arg_scope", size, _CENTRED)
        for version, size in ((1, 224), (2, 224), (3, 299))
    },
    **{
        f"slim/resnet_v{version}_{depth}": _net(f"resnet_v{version}", "resnet_arg_scope", 224, scaling)
        for version, scaling in ((1, _MEAN_SUBTRACTED), (2, _CENTRED))
        for depth in (50, 101, 152, 200)
    },
}


@dataclasses.dataclass(frozen=True)
class WithAuxiliary:
    logits: tf.Tensor
    auxiliary: tf.Tensor | None


def slim_net(name: str, args: dict[str, Any]) -> Callable[[tf.Tensor, bool], WithAuxiliary]:
    """`args` go to the network or to its arg scope, whichever takes them."""
    slim, entry = load_slim(), SLIM_NETS[name]
    module = importlib.import_module(f"tf_slim.nets.{entry.module}")
    net, arg_scope = getattr(module, name.removeprefix("slim/")), getattr(module, entry.arg_scope)
    net_keys, scope_keys = (list(inspect.signature(function).parameters) for function in (net, arg_scope))
    known = [key for key in net_keys + scope_keys if key not in ("inputs", "is_training", "reuse", "prediction_fn")]
    for key in (key for key in args if key not in known):
        raise TowersError(
            f"model.args has an unknown key '{key}'.{did_you_mean(key, known)} It takes {', '.join(known)}."
        )

    @tf.autograph.experimental.do_not_convert  # Converting all of slim is slow, and it needs none of that.
    def call(images: tf.Tensor, training: bool) -> WithAuxiliary:
        with slim.arg_scope(arg_scope(**{key: value for key, value in args.items() if key not in net_keys})):
            logits, ends = net(images, is_training=training, **{key: args[key] for key in args if key in net_keys})
        if logits.shape.rank == 4:  # The ResNets keep two axes of length 1.
            logits = tf.reduce_mean(logits, [1, 2])
        return WithAuxiliary(logits, ends.get("AuxLogits") if training else None)

    return call
