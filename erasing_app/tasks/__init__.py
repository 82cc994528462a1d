"""Tasks: Lightning modules that define a network, a loss and metrics."""

from erasing_app.tasks.base import Task
from erasing_app.tasks.classification import Classification
from erasing_app.tasks.detection import Detection
from erasing_app.tasks.reidentification import ReIdentification
from erasing_app.tasks.segmentation import Segmentation

__all__ = ["Classification", "Detection", "ReIdentification", "Segmentation", "Task"]
