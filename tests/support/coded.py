"""Random matrices in each form of codes that a file can have."""

import torch

from splitserve.kernels.quantization import DOUBLED_E2M1, Coding, QuantizedMatrix

_IQ4 = Coding(4, levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
# The coding, the group size, the type of the scales, whether it has mins, and the block size
FORMS = {
    "Q2_K": (Coding(2), 16, torch.uint8, True, 256),
    "Q3_K": (Coding(3, 4), 16, torch.int8, False, 256),
    "Q4_0": (Coding(4, 8), 32, torch.float16, False, 0),
    "Q4_K": (Coding(4), 32, torch.int8, True, 96),  # as in a shard that starts inside a block
    "Q5_1": (Coding(5), 32, torch.float16, True, 0),
    "Q6_K": (Coding(6, 32), 16, torch.int8, False, 256),
    "Q8_0": (Coding(8, 128), 32, torch.float16, False, 0),
    "IQ4_NL": (_IQ4, 32, torch.float32, False, 0),
    "W8A16": (Coding(8, 128), 96, torch.bfloat16, False, 0),
    "MXFP4": (DOUBLED_E2M1, 32, torch.float8_e8m0fnu, False, 0),
    "NVFP4": (DOUBLED_E2M1, 16, torch.float8_e4m3fn, False, 1 << 20),
}


def random_codes(form, num_outputs, depth):
    """Its products are of about the size of their inputs."""
    coding, group_size, dtype, has_mins, block_size = FORMS[form]
    values = torch.randint(1 << coding.bits, (num_outputs, depth), dtype=torch.uint8)
    unit = 1 / max(coding.levels or [1 << coding.bits]) / depth**0.5
    groups, others = (num_outputs, -(-depth // group_size)), {}

    def scales(size):
        if not block_size:
            return (size * (0.5 + torch.rand(groups))).to(dtype)
        codes = torch.randint(256, groups, dtype=torch.uint8)
        return codes.masked_fill(codes & 127 == 127, 0).view(dtype)  # not FP8's NaN

    def factors(size):
        largest = {torch.uint8: 15, torch.int8: 128, torch.float8_e4m3fn: 256}[dtype]
        found = size / largest * (0.5 + torch.rand(num_outputs, -(-depth // block_size)))
        return found if dtype.is_floating_point else found.half()

    if has_mins and dtype != torch.uint8:
        others["mins"] = scales(depth**-0.5)
    if block_size:
        others["factors"] = factors(unit)
    if block_size and has_mins:
        others["min_factors"] = factors(depth**-0.5)
    sizes = {"group_size": group_size, "block_size": block_size}
    return QuantizedMatrix(values, scales(unit), coding=coding, **sizes, **others)
