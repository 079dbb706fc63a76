"""Reading and checking the protobuf messages that routers and workers share."""
