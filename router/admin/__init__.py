"""Control calls for a whole fleet."""
