"""The base class of sources whose environments run on the host."""

import dataclasses

from jaxdqn.envs.host.env import Session, check_cpu_backend
from jaxdqn.envs.source import OpenEnvs, Source
from jaxdqn.errors import InputError
from jaxdqn.spec import PyTree, Spec

MAX_ENVS = 16_384


class OnHost(Source):
    is_on_host = True

    def live(self, state: PyTree) -> OpenEnvs:
        return Session.of(state)

    @staticmethod
    def sized(spec: Spec, num_envs: int) -> Spec:
        check_cpu_backend()
        if num_envs > MAX_ENVS:
            raise InputError(f"on the host, env.num_envs and eval.episodes are at most {MAX_ENVS:,}, not {num_envs:,}.")
        return dataclasses.replace(spec, num_envs=num_envs, on_host=True)
