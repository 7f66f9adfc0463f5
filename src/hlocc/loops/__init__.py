"""The one index algebra and the one scalar IR, in which an array is a function from an index to a scalar."""
