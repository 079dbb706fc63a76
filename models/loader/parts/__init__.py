"""Building one rank's share of each kind of sublayer."""
