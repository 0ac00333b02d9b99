"""Counters, their Prometheus form, and logging."""

from trunkline_server.telemetry.metrics import Metrics
from trunkline_server.telemetry.sharing import ModelMemory, Sharing
from trunkline_server.telemetry.stats import LevelStats, ModelStats

__all__ = ["LevelStats", "Metrics", "ModelMemory", "ModelStats", "Sharing"]
