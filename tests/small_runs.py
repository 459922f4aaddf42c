"""Quick finished runs, for the commands that read one."""

import numpy as np

import latentcert
from tests import sensors, worlds


def closure_run(folder, noise=0.05, subspace="whole", **options):
    data = worlds.carried(*worlds.dihedral(), np.random.default_rng(0), width=12, noise=noise)
    protocol = {"diagnostics": [], "subspace": subspace}
    return latentcert.certify_closure(data.table, data.latents, out=folder, protocol=protocol, **options)


def substitution_run(folder):
    return latentcert.run(
        sensors.write(folder.with_name("files"), sensors.shared_latent(np.random.default_rng(0))), folder
    )
