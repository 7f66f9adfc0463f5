"""The plan: the steps that compute a module, before they have an order or memory."""
