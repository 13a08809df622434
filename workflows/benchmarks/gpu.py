"""The exact solver on a GPU, from rows in host memory."""

from functools import partial

from hybridpca import HybridPCA, Window
from hybridpca.core.devices import require_device
from hybridpca.errors import SettingError
from workflows.benchmarks.harness import COMPONENTS, generated, race, stream, table, verdict


def gpu():
    try:
        require_device("cuda")
    except SettingError as error:
        print(f"\n### The GPU was not measured\n\n{error}")
        return
    X, fits = generated(2_000_000, 3000), {device: HybridPCA(COMPONENTS, device=device) for device in ("cpu", "cuda")}
    jobs = {f"`fit`, {device}": partial(pca.fit, X) for device, pca in fits.items()}
    jobs["streamz, cuda"] = partial(stream, X, Window("1min"), rows_a_minute=1_000_000, device="cuda")
    rates = race({name: (len(X), job) for name, job in jobs.items()}, rounds=2)
    table("Exact fits of 2,000,000 rows, 3,000 float32 features", rates, "`fit`, cpu")
    verdict("Million rows a second", rates["`fit`, cuda"] / 1e6, 2)
    on_cpu, on_gpu = (pca.explained_variance_ for pca in fits.values())
    print(f"- The eigenvalues differ by {abs(on_cpu - on_gpu).max() / on_cpu[0]:.1e} of the largest")
