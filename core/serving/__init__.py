"""What routers and workers share as servers: ports, limits on calls, and output queues."""
