"""Caffe's flags: their click options, and gflags' ways of spelling them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from caffe_on_torch import glog
from caffe_on_torch.errors import did_you_mean

from . import plugins

_EFFECT = click.Choice(["stop", "snapshot", "none"])

# Caffe's own. Each of its commands accepts all of them, and shows those that it uses.
CAFFE_FLAGS: dict[str, dict[str, Any]] = {
    "solver": {"metavar": "FILE", "help": "The solver's prototxt."},
    "model": {"metavar": "FILE", "help": "The net's prototxt."},
    "snapshot": {"metavar": "FILE|latest", "help": "A .solverstate to resume from."},
    "weights": {"metavar": "FILE[,...]", "help": "Weights to load, by layer name, in order."},
    "gpu": {"metavar": "ID[,...]|all", "help": "Run on this GPU. Training can use several."},
    "iterations": {"type": click.IntRange(min=1), "default": 50, "help": "Batches to run."},
    "phase": {"metavar": "TRAIN|TEST", "help": "The net's phase.  [default: TRAIN]"},
    "level": {
        "type": click.IntRange(-(2**31), 2**31 - 1),
        "metavar": "N",
        "help": "The net's level.",
    },
    "stage": {"metavar": "NAME[,...]", "help": "The net's stages."},
    "sigint_effect": {"type": _EFFECT, "default": "stop", "help": "What Ctrl-C does."},
    "sighup_effect": {"type": _EFFECT, "default": "snapshot", "help": "What SIGHUP does."},
    # These two are ours.
    "precision": {
        "type": click.Choice(["fp32", "tf32", "bf16"]),
        "default": "fp32",
        "help": "tf32 and bf16 trade digits for speed. Weights stay float32.",
    },
    "compile": {"is_flag": True, "default": False, "help": "Run the net through torch.compile."},
}

BACKEND = click.Choice(["lmdb", "leveldb"], case_sensitive=False)
_SIZE = {"type": click.IntRange(min=0), "metavar": "N", "default": 0}
_BOOLEAN: dict[str, Any] = {"is_flag": True, "default": False}

# Those of Caffe's tools, each of which accepts only its own.
TOOL_FLAGS: dict[str, dict[str, Any]] = {
    "backend": {
        "type": BACKEND,
        "default": "lmdb",
        "show_default": True,
        "help": "The kind of database.",
    },
    "gray": _BOOLEAN | {"help": "Read images as one channel."},
    "shuffle": _BOOLEAN | {"help": "Store the images in a random order."},
    "resize_height": _SIZE | {"help": "Resize the images to this height."},
    "resize_width": _SIZE | {"help": "Resize the images to this width."},
    "check_size": _BOOLEAN | {"help": "Stop if the images differ in size."},
    "encoded": _BOOLEAN | {"help": "Store image files rather than pixels."},
    "encode_type": {"metavar": "png|jpg|...", "default": "", "help": "Store files of this type."},
}
_BOOLEANS = [name for name, settings in (CAFFE_FLAGS | TOOL_FLAGS).items() if "is_flag" in settings]

# glog's.
LOG_FLAGS: dict[str, dict[str, Any]] = {
    "log_dir": {
        "envvar": "GLOG_log_dir",
        "metavar": "DIR",
        "help": "Also write the log to a file in this folder.",
    },
    "minloglevel": {
        "envvar": "GLOG_minloglevel",
        "type": int,
        "default": 0,
        "help": "1 hides INFO lines, 2 warnings too.",
    },
}
# These choose between stderr and files, colours and detail. The log always goes to stderr.
_IDLE_BOOLEANS = ("logtostderr", "alsologtostderr", "colorlogtostderr", "stop_logging_if_full_disk")
_IDLE_VALUES = ("v", "vmodule", "stderrthreshold", "logbuflevel", "logbufsecs", "max_log_size")


Function = Callable[..., None]


def _spelling(name: str) -> str:
    return f"--{name}/--no{name}" if name in _BOOLEANS else f"--{name}"


def _adding(flags: Mapping[str, Mapping[str, Any]]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for name, settings in reversed(list(flags.items())):
            function = click.option(_spelling(name), **settings)(function)
        return function

    return decorate


def tool_options(*used: str) -> Callable[[Function], Function]:
    """Give a command these of the tools' flags."""
    return _adding({name: TOOL_FLAGS[name] for name in used})


def net_options(*used: str, **helps: str) -> Callable[[Function], Function]:
    """Give a command these of Caffe's flags, and --plugin. It refuses the others.

    `helps` replaces the help of a flag that means something else to this command.
    """
    shown = {name: CAFFE_FLAGS[name] | {"show_default": True} for name in used}
    for name, text in helps.items():
        shown[name]["help"] = text
    return lambda function: _adding(shown)(plugins.option(function))


def options(*used: str) -> Callable[[Function], Function]:
    """For Caffe's own commands, which accept all of its flags. The log's are passed on too."""
    hidden = {"hidden": True, "expose_value": False}
    others = {name: hidden for name in CAFFE_FLAGS if name not in used}
    return lambda function: net_options(*used)(_adding(others | LOG_FLAGS)(function))


def command(least_level: int = 0) -> Callable[[Function], click.Command]:
    """A command named after its function, which runs once the log's flags have started the log."""

    def decorate(function: Function) -> click.Command:
        @wraps(function)
        def run(log_dir: str | None, minloglevel: int, **given: Any) -> None:
            glog.start(log_dir, max(minloglevel, least_level))
            function(**given)

        made = click.command(function.__name__)(run)
        made.params += [click.Option([f"--{name}"], **x) for name, x in LOG_FLAGS.items()]
        return made

    return decorate


def respell(arguments: Sequence[str], commands: Iterable[click.Command]) -> list[str]:
    """Turn a gflags command line into click's: the command first, then `--name=value`."""
    values, switches = _spellings(commands)
    words: list[str] = []
    flags = []
    rest = _with_flagfiles(arguments, ())
    for argument in rest:
        if argument == "--":
            words += rest
        elif not argument.startswith("-") or argument == "-":
            words.append(argument)
        else:
            name, equals, value = argument.removeprefix("-").removeprefix("-").partition("=")
            name = name.replace("-", "_")
            if name in ("h", "help", "helpshort", "helpfull"):
                flags.append("--help")
            elif name == "version":
                return ["--version"]
            elif name in switches:
                flags.append(_boolean(name, value, switches) if equals else switches[name])
            elif name.removeprefix("no") not in _IDLE_BOOLEANS:
                if name not in (*values, *_IDLE_VALUES):
                    advice = did_you_mean(name, values | switches)
                    raise click.UsageError(f"unknown flag {argument!r}.{advice}")
                given = value if equals else _value_of(argument, rest)
                if name in values:
                    flags.append(f"{values[name]}={given}")
    return [words[0], *flags, "--", *words[1:]] if words else ["--help"]


def _spellings(commands: Iterable[click.Command]) -> tuple[dict[str, str], dict[str, str]]:
    """click's spelling of each flag that takes a value, and of each that takes none."""
    values: dict[str, str] = {}
    switches: dict[str, str] = {}
    for option in (param for command in commands for param in command.params):
        if isinstance(option, click.Option):
            for spelling in (*option.opts, *option.secondary_opts):
                name = spelling.lstrip("-").replace("-", "_")
                if option.is_flag:
                    switches[name] = spelling
                else:
                    values[name] = max(option.opts, key=len)
    return values, switches


def _boolean(name: str, value: str, switches: dict[str, str]) -> str:
    if f"no{name}" in switches and value.lower() in ("1", "t", "true", "y", "yes"):
        return switches[name]
    if f"no{name}" in switches and value.lower() in ("0", "f", "false", "n", "no"):
        return switches[f"no{name}"]
    plain = name.removeprefix("no")
    raise click.UsageError(f"--{name} is {value!r}; write --{plain}=true or --{plain}=false.")


def _value_of(flag: str, rest: Iterator[str]) -> str:
    value = next(rest, None)
    if value is None:
        raise click.UsageError(f"{flag} needs a value.")
    return value


def _with_flagfiles(arguments: Sequence[str], open_files: tuple[Path, ...]) -> Iterator[str]:
    """The arguments, with each --flagfile replaced by the flags in it, one to a line."""
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if name not in ("-flagfile", "--flagfile"):
            yield argument
            continue
        for file in map(Path, (value if equals else _value_of(argument, rest)).split(",")):
            try:
                text = file.read_text(encoding="utf-8-sig", errors="surrogateescape")
            except OSError as error:
                raise click.UsageError(f"{file}: cannot be read: {error.strerror}.") from None
            if "\0" in text:
                raise click.UsageError(
                    f"{file}: this is a binary or UTF-16 file. Save it as UTF-8."
                )
            if file.resolve() in open_files:
                raise click.UsageError(f"{file}: this flag file includes itself.")
            lines = [line.strip() for line in text.splitlines()]
            flags = [line for line in lines if line and not line.startswith("#")]
            yield from _with_flagfiles(flags, (*open_files, file.resolve()))


def split(value: str | None) -> list[str]:
    """A flag that holds a comma list."""
    return [part for part in (value or "").split(",") if part]


def shape_option(name: str, help: str) -> Callable[[Function], Function]:
    """A flag that is given once for each blob. The command gets a dict, as its argument `name`."""
    return click.option(
        "--shape",
        "--input_shape",
        name,
        metavar="BLOB=N,C,H,W",
        multiple=True,
        callback=_shapes,
        help=f"{help} May be repeated.",
    )


def _shapes(context: click.Context, option: click.Parameter, values: Sequence[str]) -> Any:
    given = {}
    for value in values:
        name, _, sizes = value.rpartition("=")
        parts = sizes.replace("x", ",").split(",")
        if not name or not all(part.strip().isdecimal() and len(part) < 19 for part in parts):
            raise click.BadParameter(f"{value!r} is not like data=1,3,224,224.")
        given[name] = tuple(map(int, parts))
    return given
