"""Edited code counts as a changed setting."""

import functools
import sys

from jaxdqn.admission.reconcile import Mismatch
from jaxdqn.errors import ALLOW_CODE_CHANGE
from jaxdqn.runtime import fingerprint
from jaxdqn.runtime.program import Program
from jaxdqn.store.manifest import Code, Manifest


def code_of(program: Program) -> Code:
    behaviour = program.source.behaviour()
    return Code(
        program=fingerprint.of_program(*program.jaxprs, behaviour.whole),
        source=fingerprint.of_source(program.settings)
        + (fingerprint.of_source(behaviour.code) if behaviour.code else ""),
        runtime=fingerprint.runtime(),
        environment=behaviour.own,
        python=sys.implementation.cache_tag,
    )


def _is_edited(old: Code, new: Code) -> bool:
    """By the finest evidence that the two have in common."""
    if (old.runtime, old.python) == (new.runtime, new.python):
        return old.program != new.program
    return old.source != new.source or (old.python == new.python and old.environment != new.environment)


def check_code(manifest: Manifest, programs: dict[int, Program], allow_change: bool) -> list[str]:
    """Records the code of `programs`, which are by point. Returns notes for the history.

    An edit can change a program's key, so each point remembers the one that it had.
    """
    notes, before, fingerprinted = [], dict(manifest.code), functools.cache(code_of)
    for index, program in programs.items():
        stored, new = manifest.settings[index], fingerprinted(program)
        old = before.get(stored.code or program.key, new)
        is_edited = _is_edited(old, new)
        if is_edited and not allow_change:
            raise Mismatch(
                "was trained with different code: the loss, network, optimiser or environment has been edited. "
                f"Use another --out (or out=), or go on with the new code by {ALLOW_CODE_CHANGE}."
            )
        if is_edited:
            notes.append("went on with changed code")
        if old.runtime != new.runtime:
            notes.append(f"went on after an upgrade from {old.runtime}")
        stored.code, manifest.code[program.key] = program.key, new
    return list(dict.fromkeys(notes))
