"""The routes that control and describe a fleet."""
