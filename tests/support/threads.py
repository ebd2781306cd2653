import sys
from concurrent.futures import ThreadPoolExecutor


def run_concurrently(function, call_count):
    """Call `function` `call_count` times on four threads with the shortest switch interval, and return the results."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: function(), range(call_count)))
    finally:
        sys.setswitchinterval(interval)
