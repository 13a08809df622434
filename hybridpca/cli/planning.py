"""`plan`: workers, memory and solver for a stream."""

from hybridpca.cli.display import counted, results
from hybridpca.cluster.sizing import advise, measure
from hybridpca.core.spec import PCASpec
from hybridpca.windows.window import Window


def show_plan(features: int, components: int, partitions: int, window: Window, rate: float, dtype: str) -> None:
    specs = [PCASpec(components, solver=solver) for solver in ("exact", "sketch")]
    specs[0].most_components(features)
    costs = measure(features, specs[0], dtype)
    results.print(
        f"One core here summarises {1 / costs.summarise_a_row:,.0f} rows a second, folds {1 / costs.fold_a_row:,.0f}, "
        f"and solves a window in {costs.solve:.2g} s.\nTo learn {rate:,.0f} rows a second:"
    )
    exact, sketch = (advise(costs, features, spec, partitions, window, rate) for spec in specs)
    for advice in (exact, sketch):
        results.print(
            f"  {advice.solver}: {counted(advice.workers, 'worker')} of one core and {advice.bytes_each / 1e9:.2f} GB, "
            f"{advice.workers // partitions} for each partition"
        )
    chosen = sketch if exact.workers > 2 * sketch.workers and sketch.solver_load < 1 else exact
    results.print(f"Advice: the {chosen.solver} solver on {counted(chosen.workers, 'worker')}.")
    if chosen.solver_load >= 1:
        results.print(
            f"A model takes {chosen.solver_load:.1f} slides to make, on any number of workers. Slide less often."
        )
    if rate * costs.take_a_row >= 1:
        results.print(f"One process can emit at most {1 / costs.take_a_row:,.0f} such rows a second. Split the stream.")
