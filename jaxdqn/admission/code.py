"""Edited code counts as a changed setting."""

import functools

from jaxdqn.admission.reconcile import Mismatch
from jaxdqn.runtime import fingerprint
from jaxdqn.runtime.program import Program
from jaxdqn.store.manifest import Code, Manifest


def code_of(program: Program) -> Code:
    env = program.settings.env
    host_code = fingerprint.of_source(env.source().code()) if env.on_host else ""
    return Code(
        program=fingerprint.of_program(*program.jaxprs, host_code),
        source=fingerprint.of_source(program.settings) + host_code,
        runtime=fingerprint.runtime(),
    )


def check_code(manifest: Manifest, programs: dict[int, Program], allow_change: bool) -> list[str]:
    """Records the code of `programs`, which are by point. Returns notes for the history.

    An edit can change a program's key, so each point remembers the one that it had.
    """
    notes, before, fingerprinted = [], dict(manifest.code), functools.cache(code_of)
    for index, program in programs.items():
        stored, new = manifest.settings[index], fingerprinted(program)
        old = before.get(stored.code or program.key, new)
        is_upgrade = old.runtime != new.runtime
        is_edited = old.source != new.source if is_upgrade else old.program != new.program
        if is_edited and not allow_change:
            raise Mismatch(
                "was trained with different code: the loss, network, optimiser or environment has been edited. "
                "Use another --out, or --allow-code-change to go on with the new code."
            )
        if is_edited:
            notes.append("went on with changed code")
        if is_upgrade:
            notes.append(f"went on after an upgrade from {old.runtime}")
        stored.code, manifest.code[program.key] = program.key, new
    return list(dict.fromkeys(notes))
