"""The passes that order a plan, merge its launches and give it memory."""
