"""One scheduler for all models: admission, queues, batching and preemption.

`cost`, `work`, `flow`, `admission` and `planner` are the policy: they are given the time and touch no thread, array
or session. `lane`, `route` and `execution` know a model's arrays, and `core` joins both halves to the event loop.
"""

from trunkline_server.scheduler.core import Scheduler
from trunkline_server.scheduler.lane import Lane, Session
from trunkline_server.scheduler.settings import LevelPolicy, QueuePolicy, SchedulerLimits

__all__ = ["Lane", "LevelPolicy", "QueuePolicy", "Scheduler", "SchedulerLimits", "Session"]
