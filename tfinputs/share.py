"""What one caller must produce. Nothing else reads `params`, configs or contexts."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import Any

from tfinputs._tf import eager_context, tf
from tfinputs.errors import ConfigError, check_int

MOST_ROWS = 2**27  # In a global batch.

_PER_HOST_V2 = 3  # tf.compat.v1.estimator.tpu.InputPipelineConfig.PER_HOST_V2

# Each launcher's count of processes. SLURM_NTASKS is not one: a batch script's lone process has it.
_PROCESS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclasses.dataclass(frozen=True)
class Share:
    """Slice `index` of `count` of each global batch, delivered `rows_per_batch` at a time."""

    global_batch: int
    index: int
    count: int
    rows_per_batch: int

    @property
    def rows_per_step(self) -> int:
        return self.global_batch // self.count

    @property
    def batches_per_step(self) -> int:
        return self.rows_per_step // self.rows_per_batch

    def resized(self, global_batch: int) -> Share:
        """Returns the same caller's share of a global batch of another size."""
        return _cut(global_batch, self.index, self.count, self.global_batch // self.rows_per_batch)


def _cut(global_batch: int, index: int, count: int, batches: int) -> Share:
    """Returns the share when all `count` callers together deliver `batches` batches a step."""
    if batches % count:
        raise ConfigError(
            f"{batches} replicas cannot be fed evenly by {count} input pipelines. Give every "
            "worker the same number of replicas."
        )
    if global_batch % batches:
        below = global_batch // batches * batches
        nearest = f"{below} or {below + batches}" if below else f"{batches}"
        raise ConfigError(
            f"The global batch size {global_batch} cannot be divided among {batches} replicas or "
            f"hosts. Use a multiple of {batches}, such as {nearest}."
        )
    return Share(global_batch, index, count, global_batch // batches)


def tpu_context(params: Mapping[str, Any] | None) -> Any:
    """Returns TPUEstimator's context if `params` holds one, else None."""
    context = (params or {}).get("context")
    return context if hasattr(context, "current_input_fn_deployment") else None


def run_config(params: Mapping[str, Any] | None, config: Any) -> Any:
    """Returns `config`, or TPUEstimator's own if the caller passed only `params` on."""
    internal = getattr(tpu_context(params), "_internal_ctx", None)
    return internal.config if config is None and internal is not None else config


def remote_worker(params: Mapping[str, Any] | None = None) -> str | None:
    """Returns the other process that will run a dataset built here and now, if there is one."""
    if (context := tpu_context(params)) is not None:
        device = tf.DeviceSpec.from_string(context.current_input_fn_deployment()[0] or "")
        return None if device.job in (None, "localhost") else f"the TPU host {device.to_string()}"
    if has_parameter_servers():
        return "ParameterServerStrategy's workers"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return None
    # A strategy builds each worker's dataset inside that worker's device scope.
    with tf.init_scope():
        eager = eager_context()
        device, own = eager.device_spec, tf.DeviceSpec.from_string(eager.host_address_space())
    is_own = device.job is None or (device.job, device.task or 0) == (own.job, own.task)
    return None if is_own else f"the worker {device.to_string()}"


def _jobs() -> set[str]:
    """Returns the jobs whose devices this process sees. With no cluster, "localhost"."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return set()
    devices = tf.config.list_logical_devices("CPU")
    return {tf.DeviceSpec.from_string(device.name).job or "localhost" for device in devices}


def is_coordinator() -> bool:
    """Returns whether this process is connected to a cluster, whose workers run its datasets."""
    return len(_jobs()) > 1


def has_parameter_servers() -> bool:
    """Returns whether this process is the coordinator of a ParameterServerStrategy."""
    return "ps" in _jobs()


def require_one_process(remedy: str, *, strategies: bool = False) -> None:
    """Raises if this process is one of several, which would all train on the same batches.

    With `strategies`, a TensorFlow cluster is taken to divide the batches by itself.
    """
    counts = {name: os.environ.get(name, "") for name in _PROCESS_COUNTS}
    # The first launcher that is set decides, since torchrun may run inside a SLURM step.
    known = [(name, int(count)) for name, count in counts.items() if count.isdigit()][:1]
    if (jax := sys.modules.get("jax")) and getattr(jax.distributed, "is_initialized", bool)():
        known.append(("jax.process_count()", jax.process_count()))
    if (torch := sys.modules.get("torch.distributed")) and getattr(torch, "is_initialized", bool)():
        known.append(("torch.distributed.get_world_size()", torch.get_world_size()))
    for name, count in known:
        if count > 1 and not (strategies and _jobs() - {"localhost"}):
            raise ConfigError(
                f"{name} is {count}, but nothing says which process this is, so all would train on "
                f"the same batches. {remedy}"
            )


def is_input_context(value: Any) -> bool:
    return hasattr(value, "input_pipeline_id")


def _check_shard(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise ConfigError(f"shard is {shard!r}; give (this process's number, how many there are).")
    index, count = check_int("shard[0]", shard[0], least=0), check_int("shard[1]", shard[1])
    if index >= count:
        raise ConfigError(f"shard is {shard!r}; its first number must be from 0 to {count - 1}.")
    return index, count


def _tpu_batches(context: Any, config: Any) -> int:
    """Returns how many batches TPUEstimator draws at each step, from all its calls together."""
    # Private, but Estimator has had its last release, and nothing public tells all modes apart.
    if (internal := getattr(context, "_internal_ctx", None)) is not None:
        return internal.global_batch_size // internal.batch_size_for_input_fn
    if not hasattr(config, "tpu_config"):
        raise ConfigError(
            "TPUEstimator's context does not say whether params['batch_size'] is per host or "
            "per core. Pass `config` on too: def input_fn(params, config), not (params)."
        )
    per_core = config.tpu_config.per_host_input_for_training == _PER_HOST_V2
    return context.num_replicas if per_core else context.current_input_fn_deployment()[2]


def share_for(
    batch_size: int | None,
    params: Mapping[str, Any] | None = None,
    config: Any = None,
    input_context: Any = None,
    shard: tuple[int, int] | None = None,
    *,
    training: bool = False,
) -> Share:
    """Returns the share of an Estimator, a TPUEstimator, a strategy, or a plain process."""
    given = (params or {}).get("batch_size")
    if given is not None:
        given = check_int('params["batch_size"]', given, most=MOST_ROWS)
    index, count, batches = 0, 1, 1
    if (context := tpu_context(params)) is not None:
        _, index, count, _ = context.current_input_fn_deployment()
        batches = _tpu_batches(context, config)
        given = given and given * batches
    elif input_context is not None:
        index, count = input_context.input_pipeline_id, input_context.num_input_pipelines
        # Asynchronous strategies count one replica, however many pipelines there are.
        batches = max(input_context.num_replicas_in_sync, count)
    elif shard is not None:
        index, count = _check_shard(shard)
        batches = count
    elif training and getattr(config, "num_worker_replicas", 1) > 1:
        # Estimator with parameter servers and no strategy: only the config tells workers apart.
        index, count = config.global_id_in_cluster, config.num_worker_replicas
        batches = count
    if batch_size is not None and given is not None and batch_size != given:
        raise ConfigError(
            f"batch_size is {batch_size}, but params['batch_size'] asks for a global batch of "
            f"{given}. Make them agree, or leave one out."
        )
    global_batch = batch_size or given
    if global_batch is None:
        raise ConfigError("There is no batch size. Give batch_size, or params['batch_size'].")
    return _cut(global_batch, index, count, batches)
