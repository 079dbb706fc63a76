"""One worker's ranks: their rendezvous, their collectives, and a step on all of them."""
