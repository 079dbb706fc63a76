"""`splitserve chaos`: a real fleet under load and random faults, checked against one with none."""
