"""The arguments of the `tinynet` command, and its handling of errors."""

import argparse
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import tinynet as tn
from tinynet.cli import commands
from tinynet.cli.files import OUTPUT_SUFFIXES

_FAILED, _BAD_USAGE, _INTERRUPTED = 1, 2, 130  # exit statuses


def _complain(kind: str, message: object) -> None:
    """Print one line. A message may quote a file, so control characters are taken out."""
    text = "".join(character if character.isprintable() else " " for character in str(message))
    print(f"tinynet: {kind}: {' '.join(text.split())}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain("error", f"{message} (see {self.prog} --help)")
        sys.exit(_BAD_USAGE)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _positive(text: str) -> float:
    if not re.fullmatch(r"[\d.]+([eE][-+]?\d+)?", text) or text.count(".") > 1 or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def _batch_axis(text: str) -> bool | int:
    """The `batch_axis` of `load_onnx`, where False says that there is none."""
    if text != "none" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected the number of an axis, or none, not {text!r}")
    return False if text == "none" else int(text)


def _shape(text: str) -> tuple[int, ...]:
    """Parse 3,8,8 or 3x8x8, perhaps in parentheses. A sample that is one number has the shape () or "scalar"."""
    if text in ("()", "scalar"):
        return ()
    return tuple(_count(size.strip()) for size in re.split("[,x]", text.strip("(),")))


def _scale(text: str) -> bool | float:
    return True if text == "auto" else _positive(text)


def _tolerance(text: str) -> float | None:
    return None if text == "none" else _positive(text)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_path, help="a tinynet, ONNX (.onnx), ncnn (.param) or tiny-dnn model")
    add(
        "--input-shape",
        type=_shape,
        action="append",
        metavar="C,H,W",
        help="of one sample, or 'scalar'; once for each input",
    )
    add("--until", action="append", metavar="NAME", help="ONNX and ncnn: a value to give; once for each output")
    add("--batch-axis", type=_batch_axis, default=True, metavar="N", help="ONNX: the inputs' batch axis, or none")
    add("--per-sample", action="store_true", help="ONNX: run the file on each sample alone")
    add("--weights", type=_path, metavar="FILE", help="take the weights from this file, such as tiny-dnn's text")


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=_path, help=f"its suffix chooses the format: {', '.join(OUTPUT_SUFFIXES)}")
    add = parser.add_argument_group("for an output in ONNX or ncnn", argument_default=argparse.SUPPRESS).add_argument
    add("--float16", action="store_true", help="store the weights in 16 bits")
    for port in ("input", "output"):
        add(f"--{port}-name", dest=f"{port}_names", action="append", metavar="NAME", help=f"once for each {port}")
    add("--opset", type=_count, metavar="N", help="ONNX only (default: the oldest from 13 on that serves)")
    add("--fixed-size", dest="any_size", action="store_false", help="do not leave the spatial axes free")
    add = parser.add_argument_group("for an output in C", argument_default=argparse.SUPPRESS).add_argument
    add("--name", help="the prefix of its identifiers (default: from the file's name)")
    add("--stream", type=_count, metavar="STEPS", help="take a sequence in chunks of so many steps, with a state")
    for port in ("input", "output"):
        add(
            f"--int8-{port}",
            type=_scale,
            metavar="SCALE",
            help=f"pass the {port} as int8; 'auto' takes the model's scale",
        )
    add("--self-test", action="store_true", help="also write a test program with known values")


def _add_quantization(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--samples",
        type=_path,
        action="append",
        required=True,
        metavar="PATH",
        help="a .npy file of typical samples, or a folder of images; once for each input",
    )
    add(
        "--tolerance",
        type=_tolerance,
        default=0.05,
        help="the relative error above which layers stay float32, or 'none' (default: %(default)s)",
    )
    add("--quantile", type=_positive, default=1.0, help="of the samples' largest values, which the scales cover")
    add("--skip", action="append", default=[], metavar="LAYER", help="keep a layer float32; may be repeated")
    add("--per-layer", action="store_true", help="one weight scale for each layer, not for each channel")


def _add_timing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", default="auto", help="one that 'tinynet devices' lists (default: %(default)s)")
    add("--batch-size", type=_count, action="append", metavar="N", help="may be repeated (default: 1)")
    add("--threads", type=_count, metavar="N", help="the most threads to use")
    add("--seconds", type=_positive, default=1.0, help="the time for each batch size (default: %(default)s)")


def _add_drawing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=_path, help="where the images go; it is made if need be")
    add("--layer", action="append", default=[], help="draw only this layer; may be repeated")
    add("--zoom", type=_count, default=1, metavar="N", help="pixels for each weight (default: %(default)s)")
    add("--signed", action="store_true", help="draw negative weights blue and positive ones red")


_COMMANDS: dict[Callable[[argparse.Namespace], None], Sequence[Callable[[argparse.ArgumentParser], None]]] = {
    commands.devices: (),
    commands.info: (_add_model,),
    commands.convert: (_add_model, _add_output),
    commands.quantize: (_add_model, _add_output, _add_quantization),
    commands.benchmark: (_add_model, _add_timing),
    commands.weights: (_add_model, _add_drawing),
}


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tinynet", description="Inspect, convert and time models. The default command is devices.")
    parser.add_argument("--version", action="version", version=f"tinynet {tn.__version__}")
    parser.set_defaults(command=commands.devices)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command, argument_groups in _COMMANDS.items():
        subparser = subparsers.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        for add_arguments in argument_groups:
            add_arguments(subparser)
    return parser


def _explanation(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"there is not enough memory. {error}"
    # The library's advice names its keyword arguments, which are options here.
    return (
        str(error)
        .replace("pass input_shape=", "pass --input-shape")
        .replace("pass batch_axis=False", "pass --batch-axis none")
        .replace("pass any_size=False", "pass --fixed-size")
        .replace("pass per_sample=True", "pass --per-sample")
        .replace("weights=False to get that untrained", "--weights FILE")
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *details, **more: _complain("warning", message)
            arguments.command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
        _complain("error", _explanation(error))
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
