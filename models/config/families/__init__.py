"""The native model families. Each maps its transformers config onto a `DecoderConfig`.

Every module in this package has a `FAMILIES` table by `model_type`, and is found by itself.
"""

import importlib
import pkgutil

from ..hf_config import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for module in pkgutil.iter_modules(__path__)
    for model_type, family in importlib.import_module(f".{module.name}", __name__).FAMILIES.items()
}
