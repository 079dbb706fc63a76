"""Installing, exporting for and starting OpenVINO GenAI."""

from contextlib import AbstractContextManager
from pathlib import Path

from splitserve.models.config.checkpoint import Checkpoint

from .environment import Environment, Launch

ENVIRONMENT = Environment("OpenVINO", "2026.4.1.0")

_PACKAGES = ("optimum-intel", "2.2.0", f"openvino-genai=={ENVIRONMENT.version}", "aiohttp")
# With no OVConfig, as from optimum-cli, a model of a billion weights would be rounded to int8.
_EXPORT = """
import sys
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig
task = "text-generation-with-past"
main_export(*sys.argv[1:], task, ov_config=OVConfig(), convert_tokenizer=True)
"""


def prepare(checkpoint: Checkpoint) -> Path:
    """The model in OpenVINO's format, with its weights still in 16 bits."""
    ENVIRONMENT.create()
    ENVIRONMENT.once("packages", lambda: ENVIRONMENT.install_for_text(*_PACKAGES))
    ENVIRONMENT.once("no-telemetry", lambda: ENVIRONMENT.run("opt_in_out", "--opt_out"))
    folder = ENVIRONMENT.model_path(checkpoint)
    export = ("python", "-P", "-c", _EXPORT, checkpoint.folder, folder)
    ENVIRONMENT.once(folder.name, lambda: ENVIRONMENT.run(*export))
    return folder


def serve(launch: Launch) -> AbstractContextManager[tuple[int, Path]]:
    script, model = Path(__file__).with_name("openvino_server.py"), prepare(launch.checkpoint)
    sizes = (str(launch.chunk_size), str(launch.kv_gib))
    return ENVIRONMENT.serve(["python", "-P", script, model, *sizes])
