"""Finds the line of source that an instruction came from, in a code object's DWARF line table."""

import io
import itertools
import os


def source_line(image: bytes, offset: int) -> str | None:
    """Gives `file:line` for an offset in the loaded code object. Only users' own kernels have a table."""
    from elftools.elf.elffile import ELFFile

    elf = ELFFile(io.BytesIO(image))
    if not elf.get_section_by_name(".debug_line"):
        return None
    dwarf = elf.get_dwarf_info(relocate_dwarf_sections=False)
    for unit in dwarf.iter_CUs():
        if (table := dwarf.line_program_for_CU(unit)) is None:
            continue
        rows = [entry.state for entry in table.get_entries() if entry.state]
        for row, following in itertools.pairwise(rows):
            if row.address <= offset < following.address and row.line and not row.end_sequence:
                files, folders = list(table["file_entry"]), list(table["include_directory"])
                if table["version"] < 5:  # which count from 1
                    files, folders = [None, *files], [b"", *folders]
                file = files[row.file]
                return f"{os.fsdecode(os.path.join(folders[file.dir_index], file.name))}:{row.line}"
    return None
