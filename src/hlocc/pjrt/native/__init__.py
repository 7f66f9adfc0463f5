"""The part of the plugin that is compiled to machine code; see `hlocc.native.language`.

A function that has the name of a PJRT function, in lower case, implements it.
"""
