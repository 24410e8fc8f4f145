"""What a recipe would cost a model in accuracy."""

from octavo.torch.inspection.api import inspect
from octavo.torch.inspection.report import Measurement, Report
from octavo.torch.inspection.weights import inspect_weights

__all__ = ["Measurement", "Report", "inspect", "inspect_weights"]
