"""Defect: Triton's autotuner compiles its candidates one after another. vLLM's GDN prefill has 88, of a second each.

Here they are compiled on all cores before the first is timed.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any


@functools.cache
def apply() -> None:
    import triton
    from triton.runtime.autotuner import Autotuner

    bench = Autotuner._bench

    def compile_all_and_bench(tuner: Any, *arguments: Any, config: Any, **options: Any) -> Any:
        if config is (candidates := tuner.prune_configs(options))[0]:
            cores = len(os.sched_getaffinity(0))
            # A candidate that does not compile fails again when it is timed, where the tuner expects that.
            with ThreadPoolExecutor(cores) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for one in candidates:
                    tuner.fn.run(*arguments, **options | one.all_kwargs() | {"warmup": True})
        return bench(tuner, *arguments, config=config, **options)

    Autotuner._bench = compile_all_and_bench
