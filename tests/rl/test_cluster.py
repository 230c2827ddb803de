import os

from mcore_rl.distributed import cluster


def test_one_process_starts_ray_twice_each_time_with_a_new_token():
    tokens = set()
    for _ in range(2):
        with cluster.connected(None):
            import ray

            tokens.add(ray.get(ray.remote(lambda: os.environ["RAY_AUTH_TOKEN"]).remote()))
    assert len(tokens) == 2
