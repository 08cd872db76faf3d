"""The formats that a processor's methods list, and modules of one layer in a given format."""

from sparsec.offers import Offer
from sparsec.options import Options
from sparsec.targets import listed_formats, target_for
from sparsec.targets.cpu import cpu_methods
from sparsec.tuner.trial import build_trial

FAMILIES = {format.name: format.family for format in listed_formats()}


def panel_formats(cpu):
    return [format for method in cpu_methods(cpu) if method.layout == "panels" for format in method.formats(1)]


def row_formats(cpu, threads):
    return [format for method in cpu_methods(cpu) if method.layout == "rows" for format in method.formats(threads)]


def trial_of(task, format, cpu):
    """By the method that lists formats of this class."""
    options = Options(threads=2)
    target = target_for(options, cpu)
    method = next(method for method in target.methods if type(format) in map(type, method.formats(1)))
    return build_trial(task, Offer(method, format), options, target)
