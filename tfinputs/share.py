"""What one caller must produce. Nothing else reads `params`, configs or contexts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfinputs._tf import tf
from tfinputs.errors import ConfigError, check_int

_PER_HOST_V2 = 3  # tf.compat.v1.estimator.tpu.InputPipelineConfig.PER_HOST_V2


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


def runs_remotely(params: Mapping[str, Any] | None) -> bool:
    """Returns whether TPUEstimator will run the dataset in another process than this."""
    context = tpu_context(params)
    device = context.current_input_fn_deployment()[0] if context is not None else None
    return tf.DeviceSpec.from_string(device or "").job not in (None, "localhost")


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
        given = check_int('params["batch_size"]', given)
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


def checkpoint_step(config: Any) -> int:
    """Returns the step of the newest checkpoint of the Estimator with this config, else 0."""
    # Not the graph's global step: under a distribution strategy the input graph has none.
    model_dir = getattr(config, "model_dir", None)
    checkpoint = tf.train.latest_checkpoint(str(model_dir)) if model_dir else None
    return int(tf.train.load_variable(checkpoint, "global_step")) if checkpoint else 0
