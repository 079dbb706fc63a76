"""The native model families. Each maps its transformers config onto a `DecoderConfig`.

Every module under this package has a `FAMILIES` table by `model_type`, and is found by itself.
"""

import importlib
import pkgutil

from ..hf_config import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for module in pkgutil.walk_packages(__path__, f"{__name__}.")
    if not module.ispkg
    for model_type, family in importlib.import_module(module.name).FAMILIES.items()
}
