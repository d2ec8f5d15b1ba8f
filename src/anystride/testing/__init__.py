"""A layout checker for anybody's operator. The modules of this package are internal: only these names are public."""

from anystride.testing.checker import Checker, assert_layouts, check_layouts
from anystride.testing.findings import Cost, Failure
from anystride.testing.report import Report
from anystride.testing.tensors import with_layout

__all__ = ["Checker", "Cost", "Failure", "Report", "assert_layouts", "check_layouts", "with_layout"]
