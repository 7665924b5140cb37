"""Ops that treat every element, or every vector or matrix on their last axes, by itself."""

from collections.abc import Iterator

from towers.compiler.ir.shardings import REPLICATED
from towers.compiler.rules.op_sharding import OpInfo, OpSharding, Rule, corresponding, entries

MAX_RANK = 8
"""The axes that are offered for a list whose elements have no known rank."""


def broadcasting(info: OpInfo, inner: int = 0) -> Iterator[OpSharding]:
    """Inputs line up at their last axes. One that lacks the axis, or is stretched along it, goes whole."""
    rank = max(info.rank(position) for position in range(len(info.inputs)))
    for axis in range(rank - inner):
        own = {position: axis - rank + info.rank(position) for position in range(len(info.inputs))}
        cut = {position: at for position, at in own.items() if at >= 0 and info.shape(position)[at] != 1}
        if cut and rank == len(info.result):  # Equal gives a scalar for shapes that do not fit.
            yield corresponding(cut, [axis] * len(info.outputs))


def _alike(info: OpInfo) -> Iterator[OpSharding]:
    """All inputs have one shape, and may be lists."""
    for axis in range(max(aval.rank or 0 for aval in info.inputs) or MAX_RANK * (info.inputs[0].shape is None)):
        yield info.along(axis, *range(len(info.inputs)))


def _select(info: OpInfo) -> Iterator[OpSharding]:
    """Its condition is a scalar, or lines up with the first axes."""
    for axis in range(info.rank(1)):
        yield info.along(axis, *range(0 if axis < info.rank(0) else 1, 3))


def _but_last(inner: int, *positions: int) -> Rule:
    return lambda info: (info.along(axis, *positions) for axis in range(info.rank() - inner))


def _bias_add(info: OpInfo) -> Iterator[OpSharding]:
    channels = channel_axis(info)
    return (info.along(axis) for axis in range(info.rank()) if axis != channels)


def channel_axis(info: OpInfo) -> int:
    return 1 if info.attr("data_format").startswith("NC") else info.rank() - 1


def _cross_entropy(info: OpInfo) -> Iterator[OpSharding]:
    """Dense labels may be one row that serves all. TensorFlow then takes an open batch for one row too."""
    cut = [position for position in (0, 1) if info.rank(position) == 2 and info.shape(position)[0] != 1]
    if cut and info.result != (1,):
        yield info.along(0, *cut)


def _spectrum(info: OpInfo) -> Iterator[OpSharding]:
    """Vectors that are not asked for are empty tensors."""
    has_vectors = info.attr("compute_v") or info.attr("compute_uv")
    for axis in range(info.rank() - 2):
        yield corresponding({0: axis}, [axis, *[axis if has_vectors else REPLICATED] * (len(info.outputs) - 1)])


def _ensure_shape(info: OpInfo) -> Iterator[OpSharding]:
    """A shard cannot check the length of its axis."""
    return (info.along(axis) for axis, length in enumerate(info.shape()) if length == info.result[axis])


def _bitcast(info: OpInfo) -> Iterator[OpSharding]:
    return (info.along(axis) for axis in range(min(info.rank(), len(info.result))))


_UNARY = """
    Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0e BesselI1e Cast Ceil CheckNumerics ComplexAbs Conj Cos Cosh
    Digamma Elu EnsureShape Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor Identity Imag Inv Invert IsFinite
    IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri Neg OnesLike PreventGradient Real Reciprocal Relu Relu6 Rint
    Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square StopGradient Tan Tanh Bucketize
"""
_GRADIENTS = """
    EluGrad FakeQuantWithMinMaxArgsGradient LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad
    SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
"""
_BINARY = """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div DivNoNan Equal FloorDiv FloorMod Greater
    GreaterEqual Igamma Igammac LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual
    Polygamma Pow RealDiv RightShift SelectV2 SquaredDifference Sub TruncateDiv Xdivy Xlog1py Xlogy
"""
ELEMENTWISE = entries(broadcasting, _UNARY + _GRADIENTS + _BINARY)

RULES = {
    **ELEMENTWISE,
    **entries(_alike, "AddN ZerosLike"),
    **entries(_but_last(1), "Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB"),
    **entries(
        _but_last(2),
        "MatrixBandPart Cholesky MatrixInverse MatrixDeterminant LogMatrixDeterminant Qr FFT2D IFFT2D",
    ),
    **entries(_but_last(2, 0, 1), "MatrixSolve"),
    **entries(_but_last(3), "AdjustContrastv2 AdjustHue AdjustSaturation"),
    "MatrixTriangularSolve": lambda info: broadcasting(info, inner=2),
    **entries(_spectrum, "SelfAdjointEigV2 Svd"),
    "EnsureShape": _ensure_shape,
    "Select": _select,
    "BiasAdd": _bias_add,
    "Bitcast": _bitcast,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    **entries(lambda info: [info.along(0, 0, 1)], "SparseSoftmaxCrossEntropyWithLogits InTopKV2 LowerBound UpperBound"),
}
