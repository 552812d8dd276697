"""The named workloads. They stand for users' networks, so no kernel may key on their shapes."""

from functools import partial

from benchmarks.chains.spec import Chain, Conv, Leaf, Reshape, Sized
from benchmarks.recurrent.spec import CHAR_GRU, SENSOR_LSTM
from benchmarks.task import Workload
from benchmarks.transformer.spec import CHAR_TRANSFORMER

deconv, valid = partial(Conv, transposed=True), partial(Conv, same=False)
dense, avgpool, maxpool = partial(Sized, "dense"), partial(Sized, "avgpool"), partial(Sized, "maxpool")


def normalized(conv: Conv) -> tuple[Leaf, ...]:
    return conv, "bn", "relu"


# fmt: off
CHAINS = [
    Chain("autoencoder", (1, 28, 28), 64, "mse", (
        Conv(16, 4, 2), "relu", Conv(32, 4, 2), "relu", "flatten", dense(32),
        dense(1568), "relu", Reshape((32, 7, 7)), deconv(16, 4, 2), "relu", deconv(1, 4, 2), "sigmoid",
    )),
    Chain("denoiser", (1, 32, 32), 16, "mse", (
        valid(6, 5), "tanh", avgpool(2), valid(16, 3), "tanh",
        deconv(6, 3, same=False), "tanh", Sized("upsample", 2), deconv(1, 5, same=False), "tanh",
    )),
    Chain("lenet", (1, 32, 32), 16, "cross_entropy", (
        valid(6, 5), "tanh", avgpool(2), valid(16, 5), "tanh", avgpool(2), valid(120, 5), "tanh", "flatten", dense(10),
    )),
    Chain("mlp", (784,), 64, "cross_entropy", (dense(256), "relu", dense(128), "relu", dense(10))),
    Chain("mobile", (3, 32, 32), 64, "cross_entropy", (
        Conv(16, 3), "bn", "relu",
        Conv(16, 3, groups=16), "bn", "relu", Conv(32, 1), "bn", "relu",
        Conv(32, 5, 2, groups=32), "bn", "relu", Conv(64, 1), "bn", "relu",
        Conv(64, 3, 2, groups=64), "bn", "relu", Conv(128, 1), "bn", "relu",
        avgpool(8), "flatten", dense(10),
    )),
    Chain("signal", (1, 1024), 32, "mse", (
        Conv(16, 8, 4), "relu", Conv(32, 8, 4), "relu", deconv(16, 8, 4), "relu", deconv(1, 8, 4),
    )),
    Chain("generator", (64,), 64, "mse", (
        dense(2048), Reshape((128, 4, 4)), "bn", "relu",
        deconv(64, 4, 2), "bn", "relu", deconv(32, 4, 2), "bn", "relu", deconv(3, 4, 2), "tanh",
    )),
]

MEDIUM_CHAINS = [
    Chain("cifar", (3, 32, 32), 256, "cross_entropy", (
        *normalized(Conv(32, 3)), *normalized(Conv(64, 3)), maxpool(2),
        *normalized(Conv(128, 3)), *normalized(Conv(128, 3)), maxpool(2),
        *normalized(Conv(256, 3)), maxpool(4), "flatten", dense(10),
    )),
    Chain("restorer", (3, 48, 48), 16, "mse", (*(Conv(64, 3), "relu") * 6, deconv(3, 4, 2))),
    Chain("decoder", (100,), 64, "mse", (
        dense(4096), Reshape((256, 4, 4)), "bn", "relu",
        *normalized(deconv(128, 4, 2)), *normalized(deconv(64, 4, 2)), *normalized(deconv(32, 4, 2)),
        deconv(3, 4, 2), "tanh",
    )),
    Chain("radiance", (60,), 8192, "mse", (*(dense(128), "relu") * 4, dense(4))),
    Chain("wide", (512,), 512, "cross_entropy", (dense(2048), "relu", dense(512), "relu", dense(100))),
]
# fmt: on

WORKLOADS: dict[str, Workload] = {workload.name: workload for workload in CHAINS + MEDIUM_CHAINS}
SEQUENCES: dict[str, Workload] = {workload.name: workload for workload in (CHAR_GRU, SENSOR_LSTM, CHAR_TRANSFORMER)}
GROUPS = {
    "small": [chain.name for chain in CHAINS],
    "medium": [chain.name for chain in MEDIUM_CHAINS],
    "all": list(WORKLOADS),
}
