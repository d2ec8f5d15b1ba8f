"""The CPU back end of the scans."""

from anystride.scan.cpu.convolution import backward as convolve_backward
from anystride.scan.cpu.convolution import forward as convolve
from anystride.scan.cpu.decoding import update
from anystride.scan.cpu.launches import backward as recur_backward
from anystride.scan.cpu.launches import forward as recur

__all__ = ["convolve", "convolve_backward", "recur", "recur_backward", "update"]
