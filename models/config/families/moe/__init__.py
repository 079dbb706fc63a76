"""The families in which every model is a mixture of experts."""
